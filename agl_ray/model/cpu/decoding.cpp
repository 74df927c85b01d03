// A whole block in two calls: before its attention and after. It only strings the other kernels together.
#include "vectors.h"

extern "C" {
void linear(const void* input, const void* weight, void* bias, void* output, Index rows, Index inputs, Index outputs,
            Index is_bf16);
void rms_norm(void* input, void* weight, void* output, Index rows, Index width, Index is_bf16, float epsilon);
void swiglu(void* gate, void* up, void* output, Index rows, Index width, Index is_bf16);
void rotate(void* input, void* cos, void* sin, void* output, Index tokens, Index heads, Index dim, Index is_bf16,
            float direction);
}

// decoding.py has the same three structures.
struct Linear {
    void *weight, *bias;  // the bias may be null
    Index inputs, outputs, is_bf16;

    void operator()(void* input, void* output, Index rows) const {
        linear(input, weight, bias, output, rows, inputs, outputs, is_bf16);
    }
};

struct Norm {
    void* weight;  // null if the block has no such norm
    Index width, is_bf16;
    float epsilon;

    void operator()(void* input, void* output, Index rows) const {
        if (weight) rms_norm(input, weight, output, rows, width, is_bf16, epsilon);
    }
};

struct Weights {
    Linear query, key, value, output, gate, up, down;
    Norm first_norm, second_norm, query_norm, key_norm;
    Index head_dim, is_bf16;
    float scaling;
};

static void add(void* addend, void* sum, Index count, Index is_bf16) {
    with_type(is_bf16, [&](auto number) {
        using T = decltype(number);
        for (Index at = 0; at < count; at += LANES)
            store((T*)sum + at, load((T*)sum + at, count - at) + load((T*)addend + at, count - at), count - at);
    });
}

// `query` is in fp32 either way, as the attention kernel takes it.
extern "C" void before_attention(const Weights* w, void* hidden, void* cos, void* sin, float* query, void* key,
                                 void* value, Index rows) {
    static thread_local Buffer buffers[2];
    Index heads = w->query.outputs / w->head_dim, kv_heads = w->key.outputs / w->head_dim;
    Index count = rows * w->query.outputs;
    void *normed = buffers[0].of(rows * w->first_norm.width), *unscaled = buffers[1].of(count);
    w->first_norm(hidden, normed, rows);
    w->query(normed, unscaled, rows);
    w->key(normed, key, rows);
    w->value(normed, value, rows);
    w->query_norm(unscaled, unscaled, rows * heads);
    w->key_norm(key, key, rows * kv_heads);
    rotate(unscaled, cos, sin, unscaled, rows, heads, w->head_dim, w->is_bf16, 1);
    rotate(key, cos, sin, key, rows, kv_heads, w->head_dim, w->is_bf16, 1);
    with_type(w->is_bf16, [&](auto number) {
        for (Index at = 0; at < count; at += LANES)
            store(query + at, load((decltype(number)*)unscaled + at, count - at) * w->scaling, count - at);
    });
}

extern "C" void after_attention(const Weights* w, void* hidden, void* attended, void* output, Index rows) {
    static thread_local Buffer buffers[3];
    Index width = w->second_norm.width, inner = w->gate.outputs;
    void *scratch = buffers[0].of(rows * width), *gate = buffers[1].of(rows * inner), *up = buffers[2].of(rows * inner);
    w->output(attended, output, rows);
    add(hidden, output, rows * width, w->is_bf16);
    w->second_norm(output, scratch, rows);
    w->gate(scratch, gate, rows);
    w->up(scratch, up, rows);
    swiglu(gate, up, gate, rows, inner, w->is_bf16);
    w->down(gate, scratch, rows);
    add(scratch, output, rows * width, w->is_bf16);
}
