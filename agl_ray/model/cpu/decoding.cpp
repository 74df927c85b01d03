// A whole block in fp32, in two calls: before its attention and after. It only strings the other kernels together.
#include "vectors.h"

extern "C" {
void linear(const float* input, const float* weight, float* output, Index rows, Index inputs, Index outputs);
void rms_norm(void* input, void* weight, void* output, Index rows, Index width, Index is_bf16, float epsilon);
void swiglu(void* gate, void* up, void* output, Index rows, Index width, Index is_bf16);
void rotate(void* input, void* cos, void* sin, void* output, Index tokens, Index heads, Index dim, Index is_bf16,
            float direction);
}

// decoding.py has the same three structures.
struct Linear {
    float *weight, *bias;  // the bias may be null
    Index inputs, outputs;

    void operator()(const float* input, float* output, Index rows) const {
        linear(input, weight, output, rows, inputs, outputs);
        for (Index row = 0; bias && row < rows; row++)
            for (Index at = 0; at < outputs; at++) output[row * outputs + at] += bias[at];
    }
};

struct Norm {
    float* weight;  // null if the block has no such norm
    Index width;
    float epsilon;

    void operator()(float* input, float* output, Index rows) const {
        if (weight) rms_norm(input, weight, output, rows, width, false, epsilon);
    }
};

struct Weights {
    Linear query, key, value, output, gate, up, down;
    Norm first_norm, second_norm, query_norm, key_norm;
    Index head_dim;
    float scaling;
};

static void add(const float* addend, float* sum, Index count) {
    for (Index at = 0; at < count; at++) sum[at] += addend[at];
}

extern "C" void before_attention(const Weights* w, float* hidden, float* cos, float* sin, float* query, float* key,
                                 float* value, Index rows) {
    static thread_local Buffer buffer;
    float* normed = buffer.of(rows * w->first_norm.width);
    Index heads = w->query.outputs / w->head_dim, kv_heads = w->key.outputs / w->head_dim;
    w->first_norm(hidden, normed, rows);
    w->query(normed, query, rows);
    w->key(normed, key, rows);
    w->value(normed, value, rows);
    w->query_norm(query, query, rows * heads);
    w->key_norm(key, key, rows * kv_heads);
    rotate(query, cos, sin, query, rows, heads, w->head_dim, false, 1);
    rotate(key, cos, sin, key, rows, kv_heads, w->head_dim, false, 1);
    for (Index at = 0; at < rows * w->query.outputs; at++) query[at] *= w->scaling;
}

extern "C" void after_attention(const Weights* w, float* hidden, float* attended, float* output, Index rows) {
    static thread_local Buffer buffers[3];
    Index width = w->second_norm.width, inner = w->gate.outputs;
    float *scratch = buffers[0].of(rows * width), *gate = buffers[1].of(rows * inner),
          *up = buffers[2].of(rows * inner);
    w->output(attended, output, rows);
    add(hidden, output, rows * width);
    w->second_norm(output, scratch, rows);
    w->gate(scratch, gate, rows);
    w->up(scratch, up, rows);
    swiglu(gate, up, gate, rows, inner, false);
    w->down(gate, scratch, rows);
    add(scratch, output, rows * width);
}
