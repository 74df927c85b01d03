// What all kernels share: vectors as wide as the processor's, a tile of a matrix product, and torch's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#ifndef LANES  // the tests set it, to check the code of other processors
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

using Index = int64_t;
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t HalfBits __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

constexpr Index CACHE_LINE = 64;  // bytes

struct Bf16 {
    uint16_t bits;
};

// Calls `kernel` with a number of the tensors' type. All arithmetic is in fp32 either way.
template <class Kernel>
void with_type(Index is_bf16, Kernel kernel) {
    is_bf16 ? kernel(Bf16{}) : kernel(float{});
}

inline Index round_up(Index count, Index step) { return (count + step - 1) / step * step; }

inline Floats load(const float* from) { return *(const Floats*)from; }

inline Floats load(const Bf16* from) { return (Floats)(__builtin_convertvector(*(const HalfBits*)from, Bits) << 16); }

inline void store(float* to, Floats vector) { *(Floats*)to = vector; }

inline void store(Bf16* to, Floats vector) {
    Bits bits = (Bits)vector, nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    *(HalfBits*)to = __builtin_convertvector(vector == vector ? nearest_even : Bits{} + 0x7FC0, HalfBits);
}

// These two touch only the first `count` numbers, for the end of a row.
template <class T>
inline Floats load(const T* from, Index count) {
    if (count >= LANES) return load(from);
    T padded[LANES] = {};
    std::copy_n(from, count, padded);
    return load(padded);
}

template <class T>
inline void store(T* to, Floats vector, Index count) {
    if (count >= LANES) return store(to, vector);
    T padded[LANES];
    store(padded, vector);
    std::copy_n(padded, count, to);
}

template <class From, class To>
inline void copy_row(const From* from, To* to, Index count) {
    Index at = 0;
    for (; at + LANES <= count; at += LANES) store(to + at, load(from + at));
    if (at < count) store(to + at, load(from + at, count - at), count - at);
}

inline Floats splat(float value) { return value - Floats{}; }

inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

inline float sum_of(Floats vector) {
    typedef float Four __attribute__((vector_size(16)));
    Four sums = {vector[0], vector[1], vector[2], vector[3]};
    for (int at = 4; at < LANES; at += 4) sums += Four{vector[at], vector[at + 1], vector[at + 2], vector[at + 3]};
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// e^x = 2^n e^r, with e^r from its Taylor series. Good to fp32's last digit or two, for x below 88.
inline Floats exp(Floats x) {
    const float rounder = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest whole number in the low bits
    Floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, of which the first is exact
    Floats series = splat(1.f / 5040);
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + term;
    Floats power_of_two = (Floats)(((Bits)shifted + 127) << 23);
    return x < -87.f ? Floats{} : series * power_of_two;
}

// The sums of a tile, 6 rows by at most 2 vectors, and their operands fill the 16 registers of AVX2.
constexpr int TILE_ROWS = 6;
constexpr int PANEL = 2 * LANES;

// Adds a product to a tile. `left(row, k)` is a number of the left matrix, which can therefore lie in any layout.
template <int VECTORS, class Left>
[[gnu::always_inline]] inline void add_product(Floats (&tile)[TILE_ROWS][VECTORS], Left left, const float* right,
                                               Index stride, Index depth) {
#pragma GCC unroll 4
    for (Index k = 0; k < depth; k++) {
        Floats columns[VECTORS];
        for (int v = 0; v < VECTORS; v++) columns[v] = load(right + k * stride + v * LANES);
#pragma GCC unroll 6
        for (int row = 0; row < TILE_ROWS; row++) {
            Floats factor = splat(left(row, k));
            for (int v = 0; v < VECTORS; v++) tile[row][v] += factor * columns[v];
        }
    }
}

// Memory that a thread keeps from call to call. It starts on a cache line, and its contents are left as they were.
class Buffer {
    std::vector<float> memory;

   public:
    float* of(Index count) {
        size_t with_room_to_align = count + CACHE_LINE / sizeof(float);
        if (memory.size() < with_room_to_align) memory.resize(with_room_to_align);
        return (float*)round_up(Index(memory.data()), CACHE_LINE);
    }
};

// From torch's stable C interface. With its threads, ours never compete with them.
extern "C" int32_t torch_parallel_for(Index begin, Index end, Index grain, void (*)(Index, Index, void*), void*);

// Runs `task` for each number below `count`. A thread takes the next when it is free, so a slow core holds up little.
template <class Task>
void in_parallel(Index count, Task task) {
    std::atomic<Index> next{0};
    auto work = [&] {
        for (Index number; (number = next++) < count;) task(number);
    };
    auto in_thread = [](Index, Index, void* own) { (*(decltype(work)*)own)(); };
    // A task fails only if memory runs out. Going on would leave the result half written.
    if (torch_parallel_for(0, count, 1, in_thread, &work) != 0) std::abort();
}
