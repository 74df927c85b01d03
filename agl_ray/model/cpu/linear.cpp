// A linear layer for few rows, as in a decoding pass, where the time goes to reading the weights.
// They are read once, in order, and where they lie, so they may be a mapped file.
#include "vectors.h"

// With Intel's AMX, oneDNN is several times as quick as these instructions.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__) && LANES == 16
#include <immintrin.h>
#define MULTIPLIES_BF16
#endif

// Rows that fill only one vector leave registers free, and six sums alone would wait for one another.
constexpr int LONG_TILE = LANES == 16 ? 2 * TILE_ROWS : TILE_ROWS;
constexpr Index OUTPUTS_PER_TASK = 16 * TILE_ROWS;
constexpr Index ROWS_PER_TASK = 64;  // their panels stay in the second-level cache
constexpr int WORDS_PER_LINE = CACHE_LINE / sizeof(float);

// A word is one number in fp32 or two in bf16, which the processor multiplies and adds at once. Only these two
// functions look inside one.
typedef float Word __attribute__((may_alias));

inline Floats multiply_add(Floats sums, const Word* word, Floats words, float) { return sums + splat(*word) * words; }

#ifdef MULTIPLIES_BF16
inline Floats multiply_add(Floats sums, const Word* word, Floats words, Bf16) {
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_ps(*word), (__m512bh)words);
}
#endif

template <class T, int OUTPUTS, int VECTORS>
[[gnu::always_inline]] inline void add_words(Floats (&tile)[OUTPUTS][VECTORS], const Word* const* weights,
                                             const Word* panel, Index first, Index end) {
#pragma GCC unroll 4
    for (Index k = first; k < end; k++) {
        Floats columns[VECTORS];
        for (int v = 0; v < VECTORS; v++) columns[v] = load(panel + k * PANEL + v * LANES);
#pragma GCC unroll 12
        for (int row = 0; row < OUTPUTS; row++)
            for (int v = 0; v < VECTORS; v++)
                tile[row][v] = multiply_add(tile[row][v], weights[row] + k, columns[v], T{});
    }
}

// Writes the outputs from `first` on, for one panel of rows. Meanwhile it fetches the weights of the next tile.
template <class T, int OUTPUTS, int VECTORS>
static void tile_of_outputs(const Word* panel, const Word* weight, const T* bias, T* output, Index first, Index rows,
                            Index words, Index outputs, bool fetch) {
    Index count = std::min<Index>(OUTPUTS, outputs - first);
    const Word* weights[OUTPUTS];
    for (int each = 0; each < OUTPUTS; each++)
        weights[each] = weight + (first + std::min<Index>(each, count - 1)) * words;
    const Word* next = weight + (first + count) * words;

    Floats tile[OUTPUTS][VECTORS] = {};
    Index done = 0;
    for (; fetch && done + WORDS_PER_LINE <= words; done += WORDS_PER_LINE) {
        for (int line = 0; line < OUTPUTS; line++)
            __builtin_prefetch(next + done * OUTPUTS + line * WORDS_PER_LINE);
        add_words<T>(tile, weights, panel, done, done + WORDS_PER_LINE);
    }
    add_words<T>(tile, weights, panel, done, words);

    T sums[OUTPUTS][PANEL];
    for (int each = 0; each < OUTPUTS; each++) {
        float offset = bias && each < count ? load(bias + first + each, 1)[0] : 0;
        for (int v = 0; v < VECTORS; v++) store(sums[each] + v * LANES, tile[each][v] + offset);
    }
    for (Index row = 0; row < rows; row++)
        for (Index each = 0; each < count; each++) output[row * outputs + first + each] = sums[each][row];
}

template <class T>
static void multiply(const Word* input, const Word* weight, const T* bias, T* output, Index rows, Index words,
                     Index outputs) {
    // A panel is some rows of the input, transposed, so that each has a lane.
    static thread_local Buffer buffer;
    Word* panels = buffer.of(round_up(rows, PANEL) * words);
    in_parallel(round_up(rows, PANEL) / PANEL, [&](Index number) {
        Index row = number * PANEL, lanes = rows - row > LANES ? PANEL : LANES;
        for (Index lane = 0; lane < lanes; lane += LANES) {
            const Word* from[LANES];
            for (int each = 0; each < LANES; each++) from[each] = input + std::min(row + lane + each, rows - 1) * words;
            for (Index k = 0; k < words; k++)
                for (int each = 0; each < LANES; each++) panels[row * words + k * PANEL + lane + each] = from[each][k];
        }
    });
    Index runs = round_up(outputs, OUTPUTS_PER_TASK) / OUTPUTS_PER_TASK;
    in_parallel(runs * (round_up(rows, ROWS_PER_TASK) / ROWS_PER_TASK), [&](Index task) {
        Index first_output = task % runs * OUTPUTS_PER_TASK,
              end_output = std::min(outputs, first_output + OUTPUTS_PER_TASK);
        Index first_row = task / runs * ROWS_PER_TASK, end_row = std::min(rows, first_row + ROWS_PER_TASK);
        if (rows <= LANES) {
            for (Index first = first_output; first < end_output; first += LONG_TILE)
                tile_of_outputs<T, LONG_TILE, 1>(panels, weight, bias, output, first, rows, words, outputs, true);
            return;
        }
        for (Index first = first_output; first < end_output; first += TILE_ROWS)
            for (Index row = first_row; row < end_row; row += PANEL) {
                Index count = std::min<Index>(PANEL, rows - row);
                auto tile = count > LANES ? tile_of_outputs<T, TILE_ROWS, 2> : tile_of_outputs<T, TILE_ROWS, 1>;
                tile(panels + row * words, weight, bias, output + row * outputs, first, count, words, outputs,
                     row == first_row);
            }
    });
}

extern "C" int multiplies_bf16() {
#ifdef MULTIPLIES_BF16
    return true;
#else
    return false;
#endif
}

// output[rows, outputs] = input[rows, inputs] times the transpose of weight[outputs, inputs], plus a bias unless that
// is null. For bf16, `multiplies_bf16` must hold and `inputs` must be even.
extern "C" void linear(const Word* input, const Word* weight, void* bias, void* output, Index rows, Index inputs,
                       Index outputs, Index is_bf16) {
    if (!is_bf16) return multiply(input, weight, (float*)bias, (float*)output, rows, inputs, outputs);
#ifdef MULTIPLIES_BF16
    multiply(input, weight, (Bf16*)bias, (Bf16*)output, rows, inputs / 2, outputs);
#endif
}
