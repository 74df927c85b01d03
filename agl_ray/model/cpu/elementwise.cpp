// What lies between a block's matrix products, each in one pass over memory where torch makes five to twelve.
// The output of a forward kernel may be its first input.
#include "vectors.h"

constexpr Index NUMBERS_PER_TASK = 1 << 14;

template <class Work>
static void for_each_row(Index rows, Index width, Work work) {
    Index step = std::max<Index>(1, NUMBERS_PER_TASK / width);
    in_parallel(round_up(rows, step) / step, [&](Index task) {
        for (Index row = task * step; row < std::min(rows, (task + 1) * step); row++) work(row * width);
    });
}

// 1 over the root of the mean square.
template <class T>
static float norm_scale(const T* row, Index width, float epsilon) {
    Floats squares = {};
    for (Index at = 0; at < width; at += LANES) squares += load(row + at, width - at) * load(row + at, width - at);
    return 1 / std::sqrt(sum_of(squares) / width + epsilon);
}

extern "C" void rms_norm(void* input, void* weight, void* output, Index rows, Index width, Index is_bf16,
                         float epsilon) {
    with_type(is_bf16, [&](auto number) {
        using T = decltype(number);
        for_each_row(rows, width, [&](Index start) {
            T *x = (T*)input + start, *y = (T*)output + start, *w = (T*)weight;
            float scale = norm_scale(x, width, epsilon);
            for (Index at = 0, left = width; left > 0; at += LANES, left -= LANES)
                store(y + at, load(x + at, left) * scale * load(w + at, left), left);
        });
    });
}

// With n the normalised row and g its gradient, that of the input is scale (g - n mean(g n)).
// Each of `parts` runs of rows adds to its own row of of_weight[parts, width].
extern "C" void rms_norm_backward(void* input, void* weight, void* of_output, void* of_input, float* of_weight,
                                  Index parts, Index rows, Index width, Index is_bf16, float epsilon) {
    with_type(is_bf16, [&](auto number) {
        using T = decltype(number);
        in_parallel(parts, [&](Index part) {
            for (Index row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
                T *x = (T*)input + row * width, *dy = (T*)of_output + row * width, *dx = (T*)of_input + row * width;
                T* w = (T*)weight;
                float *dw = of_weight + part * width, scale = norm_scale(x, width, epsilon);
                Floats products = {};
                for (Index at = 0, left = width; left > 0; at += LANES, left -= LANES) {
                    Floats of_w = load(dy + at, left) * load(x + at, left) * scale;
                    store(dw + at, load(dw + at, left) + of_w, left);
                    products += of_w * load(w + at, left);
                }
                float mean = sum_of(products) / width;
                for (Index at = 0, left = width; left > 0; at += LANES, left -= LANES)
                    store(dx + at,
                          scale * (load(dy + at, left) * load(w + at, left) - load(x + at, left) * scale * mean), left);
            }
        });
    });
}

static Floats sigmoid(Floats x) {
    Floats small = exp(x < 0 ? x : -x);  // so that it cannot overflow
    return (x < 0 ? small : splat(1)) / (1 + small);
}

// silu(gate) up
extern "C" void swiglu(void* gate, void* up, void* output, Index rows, Index width, Index is_bf16) {
    with_type(is_bf16, [&](auto number) {
        using T = decltype(number);
        for_each_row(rows, width, [&](Index start) {
            for (Index at = start, left = width; left > 0; at += LANES, left -= LANES) {
                Floats g = load((T*)gate + at, left);
                store((T*)output + at, g * sigmoid(g) * load((T*)up + at, left), left);
            }
        });
    });
}

extern "C" void swiglu_backward(void* gate, void* up, void* of_output, void* of_gate, void* of_up, Index rows,
                                Index width, Index is_bf16) {
    with_type(is_bf16, [&](auto number) {
        using T = decltype(number);
        for_each_row(rows, width, [&](Index start) {
            for (Index at = start, left = width; left > 0; at += LANES, left -= LANES) {
                Floats g = load((T*)gate + at, left), s = sigmoid(g), dy = load((T*)of_output + at, left);
                store((T*)of_gate + at, dy * load((T*)up + at, left) * s * (1 + g * (1 - s)), left);
                store((T*)of_up + at, dy * g * s, left);
            }
        });
    });
}

// Rotary embedding of input[tokens, heads, dim]: number i of a head's first half and number i of its second are a point
// that turns by an angle, given as cos and sin[tokens, dim]. The gradient is the turn back, with `direction` -1.
extern "C" void rotate(void* input, void* cos, void* sin, void* output, Index tokens, Index heads, Index dim,
                       Index is_bf16, float direction) {
    with_type(is_bf16, [&](auto number) {
        using T = decltype(number);
        for_each_row(tokens, heads * dim, [&](Index start) {
            Index half = dim / 2;
            for (Index at = 0, left = half; left > 0; at += LANES, left -= LANES) {
                Floats c = load((T*)cos + start / heads + at, left),
                       s = direction * load((T*)sin + start / heads + at, left);
                for (Index first = start + at; first < start + heads * dim; first += dim) {
                    Floats x = load((T*)input + first, left), y = load((T*)input + first + half, left);
                    store((T*)output + first, x * c - y * s, left);
                    store((T*)output + first + half, y * c + x * s, left);
                }
            }
        });
    });
}
