// A linear layer in fp32 for few rows, as in a decoding pass, where the time goes to reading the weights.
// They are read once, in order, and where they lie, so they may be a mapped file.
#include "vectors.h"

constexpr Index OUTPUTS_PER_TASK = 16 * TILE_ROWS;
constexpr Index ROWS_PER_TASK = 64;  // their panels stay in the second-level cache
constexpr int FLOATS_PER_LINE = CACHE_LINE / sizeof(float);

// Writes the outputs from `first` on, for one panel of rows. Meanwhile it fetches the weights of the next tile.
template <int VECTORS>
static void tile_of_outputs(const float* panel, const float* weight, float* output, Index first, Index rows,
                            Index inputs, Index outputs, bool fetch) {
    Index count = std::min<Index>(TILE_ROWS, outputs - first);
    const float* weights[TILE_ROWS];
    for (int each = 0; each < TILE_ROWS; each++)
        weights[each] = weight + (first + std::min<Index>(each, count - 1)) * inputs;
    const float* next = weight + (first + count) * inputs;

    Floats tile[TILE_ROWS][VECTORS] = {};
    Index done = 0;
    auto left = [&](int row, Index k) { return weights[row][done + k]; };
    for (; fetch && done + FLOATS_PER_LINE <= inputs; done += FLOATS_PER_LINE) {
        for (int line = 0; line < TILE_ROWS; line++)
            __builtin_prefetch(next + done * TILE_ROWS + line * FLOATS_PER_LINE);
        add_product(tile, left, panel + done * PANEL, PANEL, FLOATS_PER_LINE);
    }
    add_product(tile, left, panel + done * PANEL, PANEL, inputs - done);

    float sums[TILE_ROWS][PANEL];
    for (int each = 0; each < TILE_ROWS; each++)
        for (int v = 0; v < VECTORS; v++) store(sums[each] + v * LANES, tile[each][v]);
    for (Index row = 0; row < rows; row++)
        for (Index each = 0; each < count; each++) output[row * outputs + first + each] = sums[each][row];
}

// output[rows, outputs] = input[rows, inputs] times the transpose of weight[outputs, inputs]
extern "C" void linear(const float* input, const float* weight, float* output, Index rows, Index inputs,
                       Index outputs) {
    // A panel is some rows of the input, transposed, so that each has a lane.
    static thread_local Buffer buffer;
    float* panels = buffer.of(round_up(rows, PANEL) * inputs);
    in_parallel(round_up(rows, PANEL) / PANEL, [&](Index number) {
        Index row = number * PANEL, lanes = rows - row > LANES ? PANEL : LANES;
        for (Index lane = 0; lane < lanes; lane += LANES) {
            const float* from[LANES];
            for (int each = 0; each < LANES; each++)
                from[each] = input + std::min(row + lane + each, rows - 1) * inputs;
            for (Index k = 0; k < inputs; k++)
                for (int each = 0; each < LANES; each++) panels[row * inputs + k * PANEL + lane + each] = from[each][k];
        }
    });
    Index runs = round_up(outputs, OUTPUTS_PER_TASK) / OUTPUTS_PER_TASK;
    in_parallel(runs * (round_up(rows, ROWS_PER_TASK) / ROWS_PER_TASK), [&](Index task) {
        Index first_output = task % runs * OUTPUTS_PER_TASK,
              end_output = std::min(outputs, first_output + OUTPUTS_PER_TASK);
        Index first_row = task / runs * ROWS_PER_TASK, end_row = std::min(rows, first_row + ROWS_PER_TASK);
        for (Index first = first_output; first < end_output; first += TILE_ROWS)
            for (Index row = first_row; row < end_row; row += PANEL) {
                Index count = std::min<Index>(PANEL, rows - row);
                auto tile = count > LANES ? tile_of_outputs<2> : tile_of_outputs<1>;
                tile(panels + row * inputs, weight, output + row * outputs, first, count, inputs, outputs,
                     row == first_row);
            }
    });
}
