// Attention in which a block of up to 32 tokens has its own list of keys, and a bit for each token that sees one.
// That describes a prefix tree as well as a KV cache. As in FlashAttention, the keys are taken a chunk at a time, so no
// matrix of all scores is ever held. Scores lie as [key, query], with each query in a lane.
#include "vectors.h"

constexpr Index CHUNK = 8 * TILE_ROWS;  // keys
constexpr Index KEYS_AHEAD = 8;
constexpr int KEYS_AT_ONCE = 8;  // their sums do not wait for one another

// The fields of `_Problem` in attention.py.
struct Problem {
    const int64_t* token_starts;  // [blocks + 1], into the next
    const int32_t* tokens;
    const int64_t* key_starts;  // [blocks + 1], into the next two
    const int32_t* slots;
    const uint32_t* seen_by;
    const float* query;  // [token, head, group, dim], scaled
    const void* key;     // [slot, head, dim], with `slot_stride` numbers from slot to slot
    const void* value;
    void* output;     // as the query
    float* log_sums;  // [token, head, group]: the logarithm of the softmax's denominator
    Index blocks, heads, group, dim, slot_stride, is_bf16;
    Index continues;  // whether `output` and `log_sums` already hold the result for other keys of these lone tokens
};

// A thread's own matrix, with room for whole tiles.
struct Matrix {
    float* numbers;
    Index width;

    Matrix(Buffer& buffer, Index rows, Index columns) : width(round_up(columns, LANES)) {
        numbers = buffer.of(round_up(rows, TILE_ROWS) * width + TILE_ROWS);  // a transposed tile reads past a row
    }
    float* operator[](Index row) const { return numbers + row * width; }
    void clear(Index rows) const { std::fill_n(numbers, round_up(rows, TILE_ROWS) * width, 0.f); }
};

enum Mode { SET, ADD };

template <int VECTORS, class Left>
static inline void multiply_tile(Mode mode, float* result, Index stride, Left left, const float* right, Index depth) {
    Floats tile[TILE_ROWS][VECTORS] = {};
    add_product(tile, left, right, stride, depth);
    for (int row = 0; row < TILE_ROWS; row++)
        for (int v = 0; v < VECTORS; v++) {
            float* place = result + row * stride + v * LANES;
            store(place, mode == ADD ? load(place) + tile[row][v] : tile[row][v]);
        }
}

// result[rows] = left[rows, depth] right[depth], or the same with the transpose of left[depth, rows].
// Rows are computed in whole tiles; those past the end hold nothing of use.
template <bool TRANSPOSE>
static void multiply(Mode mode, const Matrix& result, const Matrix& left, const Matrix& right, Index rows,
                     Index depth) {
    for (Index column = 0; column < result.width; column += PANEL)
        for (Index first = 0; first < rows; first += TILE_ROWS) {
            auto number = [&](int row, Index k) { return TRANSPOSE ? left[k][first + row] : left[first + row][k]; };
            if (column + PANEL <= result.width)
                multiply_tile<2>(mode, result[first] + column, result.width, number, right[0] + column, depth);
            else
                multiply_tile<1>(mode, result[first] + column, result.width, number, right[0] + column, depth);
        }
}

// The queries of one block that share one KV head.
template <class T>
struct Block {
    const Problem& problem;
    Index head, first_token, queries, first_key, end_key;

    Block(const Problem& p, Index number, Index head)
        : problem(p),
          head(head),
          first_token(p.token_starts[number]),
          queries((p.token_starts[number + 1] - first_token) * p.group),
          first_key(p.key_starts[number]),
          end_key(p.key_starts[number + 1]) {}

    // Where a query is among those of all tokens and heads.
    Index place(Index query) const {
        return (problem.tokens[first_token + query / problem.group] * problem.heads + head) * problem.group +
               query % problem.group;
    }

    template <class Number>
    void read_rows(const Number* all, const Matrix& rows) const {
        rows.clear(queries);
        for (Index q = 0; q < queries; q++) copy_row(all + place(q) * problem.dim, rows[q], problem.dim);
    }

    template <class Number>
    void write_rows(const Matrix& rows, Number* all) const {
        for (Index q = 0; q < queries; q++) copy_row(rows[q], all + place(q) * problem.dim, problem.dim);
    }

    // For each lane, the bit of its token. Spare lanes get none, and so see nothing.
    void token_bits(const Matrix& bits) const {
        for (Index q = 0; q < bits.width; q++) {
            uint32_t bit = q < queries ? 1u << q / problem.group : 0;
            std::memcpy(bits[0] + q, &bit, sizeof bit);
        }
    }

    Floats masked(Floats scores, Index key, Floats bits) const {
        return ((Bits)bits & problem.seen_by[key]) != 0 ? scores : splat(-INFINITY);
    }

    // Slots lie too far apart for the processor to foresee, so each is fetched a few keys ahead.
    void read_chunk(Index first, Index count, const Matrix& keys, const Matrix& values) const {
        const T *all_keys = (const T*)problem.key + head * problem.dim,
                *all_values = (const T*)problem.value + head * problem.dim;
        Index dim = problem.dim;
        for (Index each = 0; each < count; each++) {
            Index offset = problem.slots[first + each] * problem.slot_stride;
            Index ahead = problem.slots[std::min(first + each + KEYS_AHEAD, end_key - 1)] * problem.slot_stride;
            for (Index d = 0; d < dim; d += CACHE_LINE / sizeof(T)) {
                __builtin_prefetch(all_keys + ahead + d);
                __builtin_prefetch(all_values + ahead + d);
            }
            copy_row(all_keys + offset, keys[each], dim);
            copy_row(all_values + offset, values[each], dim);
        }
    }
};

static void transpose(const Matrix& from, const Matrix& to, Index rows, Index columns) {
    to.clear(columns);
    for (Index row = 0; row < rows; row++)
        for (Index column = 0; column < columns; column++) to[column][row] = from[row][column];
}

template <class T>
static void forward(const Block<T>& block) {
    static thread_local Buffer buffers[9];
    Index dim = block.problem.dim, queries = block.queries;
    Matrix rows(buffers[0], queries, dim), query(buffers[1], dim, queries), output(buffers[2], dim, queries);
    Matrix keys(buffers[3], CHUNK, dim), values(buffers[4], CHUNK, dim), scores(buffers[5], CHUNK, queries);
    Matrix bits(buffers[6], 1, queries), highest(buffers[7], 1, queries), sums(buffers[8], 1, queries);
    block.read_rows(block.problem.query, rows);
    transpose(rows, query, queries, dim);
    block.token_bits(bits);
    output.clear(dim);
    sums.clear(1);
    std::fill_n(highest[0], highest.width, -1e30f);  // finite, since a query may see no key of the first chunk

    for (Index first = block.first_key; first < block.end_key; first += CHUNK) {
        Index count = std::min(CHUNK, block.end_key - first);
        block.read_chunk(first, count, keys, values);
        multiply<false>(SET, scores, keys, query, count, dim);
        for (Index q = 0; q < scores.width; q += LANES) {
            Floats before = load(highest[0] + q), top = before, sum = {};
            for (Index key = 0; key < count; key++) {
                Floats score = block.masked(load(scores[key] + q), first + key, load(bits[0] + q));
                store(scores[key] + q, score);
                top = larger(top, score);
            }
            for (Index key = 0; key < count; key++) {
                Floats weight = exp(load(scores[key] + q) - top);
                store(scores[key] + q, weight);
                sum += weight;
            }
            Floats shrink = exp(before - top);  // brings the earlier chunks to the new highest score
            for (Index d = 0; d < dim; d++) store(output[d] + q, load(output[d] + q) * shrink);
            store(sums[0] + q, load(sums[0] + q) * shrink + sum);
            store(highest[0] + q, top);
        }
        multiply<true>(ADD, output, values, scores, dim, count);
    }

    for (Index d = 0; d < dim; d++)
        for (Index q = 0; q < output.width; q += LANES) store(output[d] + q, load(output[d] + q) / load(sums[0] + q));
    transpose(output, rows, dim, queries);
    block.write_rows(rows, (T*)block.problem.output);
    for (Index q = 0; q < queries; q++) block.problem.log_sums[block.place(q)] = highest[0][q] + std::log(sums[0][q]);
}

// A decoded token has too few queries to fill the lanes, so here its scores lie as [query, key]. It sees all its keys.
template <class T>
static void forward_one_token(const Block<T>& block) {
    static thread_local Buffer buffers[7];
    Index dim = block.problem.dim, queries = block.queries;
    Matrix query(buffers[0], queries, dim), output(buffers[1], queries, dim), scores(buffers[2], queries, CHUNK);
    Matrix keys(buffers[3], CHUNK, dim), values(buffers[4], CHUNK, dim);
    float *highest = buffers[5].of(queries), *sums = buffers[6].of(queries);
    block.read_rows(block.problem.query, query);
    output.clear(queries);
    if (keys.width > dim) keys.clear(CHUNK);
    std::fill_n(highest, queries, -1e30f);
    std::fill_n(sums, queries, 0.f);
    if (block.problem.continues) {
        block.read_rows((const T*)block.problem.output, output);
        for (Index q = 0; q < queries; q++) highest[q] = block.problem.log_sums[block.place(q)];
        std::fill_n(sums, queries, 1.f);
    }

    for (Index first = block.first_key; first < block.end_key; first += CHUNK) {
        Index count = std::min(CHUNK, block.end_key - first);
        block.read_chunk(first, count, keys, values);
        for (Index q = 0; q < queries; q++) {
            float top = highest[q];
            for (Index key = 0; key < count; key += KEYS_AT_ONCE) {
                Floats products[KEYS_AT_ONCE] = {};
                for (Index d = 0; d < keys.width; d += LANES)
                    for (int each = 0; each < KEYS_AT_ONCE; each++)
                        products[each] += load(query[q] + d) * load(keys[key + each] + d);
                for (int each = 0; each < KEYS_AT_ONCE; each++) scores[q][key + each] = sum_of(products[each]);
            }
            std::fill(scores[q] + count, scores[q] + CHUNK, -INFINITY);
            Floats tops = splat(top), sum = {};
            for (Index key = 0; key < CHUNK; key += LANES) tops = larger(tops, load(scores[q] + key));
            for (int lane = 0; lane < LANES; lane++) top = std::max(top, tops[lane]);
            for (Index key = 0; key < CHUNK; key += LANES) {
                Floats weights = exp(load(scores[q] + key) - top);
                store(scores[q] + key, weights);
                sum += weights;
            }
            Floats shrink = exp(splat(highest[q] - top));
            for (Index d = 0; d < output.width; d += LANES) store(output[q] + d, load(output[q] + d) * shrink);
            sums[q] = sums[q] * shrink[0] + sum_of(sum);
            highest[q] = top;
        }
        multiply<false>(ADD, output, scores, values, queries, count);
    }

    for (Index q = 0; q < queries; q++) {
        for (Index d = 0; d < dim; d++) output[q][d] /= sums[q];
        block.problem.log_sums[block.place(q)] = highest[q] + std::log(sums[q]);
    }
    block.write_rows(output, (T*)block.problem.output);
}

// With P the weights and dP their gradient, that of the scores is P (dP - the sum of P dP over the keys).
// That sum is also the product of the output with its gradient.
template <class T>
static void backward(const Block<T>& block, const T* all_of_output, float* all_of_query, float* all_of_pairs) {
    static thread_local Buffer buffers[14];
    const Problem& problem = block.problem;
    Index dim = problem.dim, queries = block.queries;
    Matrix query_rows(buffers[0], queries, dim), of_output_rows(buffers[1], queries, dim),
        rows(buffers[2], queries, dim);
    Matrix query(buffers[3], dim, queries), of_output(buffers[4], dim, queries), of_query(buffers[5], dim, queries);
    Matrix keys(buffers[6], CHUNK, dim), values(buffers[7], CHUNK, dim), of_chunk(buffers[8], CHUNK, dim);
    Matrix weights(buffers[9], CHUNK, queries), of_scores(buffers[10], CHUNK, queries);
    Matrix bits(buffers[11], 1, queries), log_sums(buffers[12], 1, queries), means(buffers[13], 1, queries);
    block.read_rows(problem.query, query_rows);
    block.read_rows(all_of_output, of_output_rows);
    block.read_rows((const T*)problem.output, rows);
    transpose(query_rows, query, queries, dim);
    transpose(of_output_rows, of_output, queries, dim);
    block.token_bits(bits);
    of_query.clear(dim);
    log_sums.clear(1);
    means.clear(1);
    for (Index q = 0; q < queries; q++) {
        Floats products = {};
        for (Index d = 0; d < rows.width; d += LANES) products += load(rows[q] + d) * load(of_output_rows[q] + d);
        means[0][q] = sum_of(products);
        log_sums[0][q] = problem.log_sums[block.place(q)];
    }

    for (Index first = block.first_key; first < block.end_key; first += CHUNK) {
        Index count = std::min(CHUNK, block.end_key - first);
        auto add_chunk_to = [&](Index key_or_value) {
            for (Index key = 0; key < count; key++) {
                float* to = all_of_pairs +
                            ((Index(problem.slots[first + key]) * 2 + key_or_value) * problem.heads + block.head) * dim;
                for (Index d = 0; d < dim; d++) to[d] += of_chunk[key][d];
            }
        };
        block.read_chunk(first, count, keys, values);
        multiply<false>(SET, weights, keys, query, count, dim);
        multiply<false>(SET, of_scores, values, of_output, count, dim);
        for (Index key = 0; key < count; key++)
            for (Index q = 0; q < weights.width; q += LANES) {
                Floats score = block.masked(load(weights[key] + q), first + key, load(bits[0] + q));
                Floats weight = exp(score - load(log_sums[0] + q));
                store(weights[key] + q, weight);
                store(of_scores[key] + q, weight * (load(of_scores[key] + q) - load(means[0] + q)));
            }
        multiply<true>(ADD, of_query, keys, of_scores, dim, count);
        multiply<false>(SET, of_chunk, of_scores, query_rows, count, queries);
        add_chunk_to(0);
        multiply<false>(SET, of_chunk, weights, of_output_rows, count, queries);
        add_chunk_to(1);
    }
    transpose(of_query, rows, dim, queries);
    block.write_rows(rows, all_of_query);
}

extern "C" void attention(const Problem* p) {
    with_type(p->is_bf16, [&](auto number) {
        in_parallel(p->heads * p->blocks, [&](Index task) {
            Block<decltype(number)> block(*p, task % p->blocks, task / p->blocks);
            block.queries == p->group ? forward_one_token(block) : forward(block);
        });
    });
}

// Blocks share keys, so each of `parts` sets of blocks adds to its own of_pairs[part, slot, key or value, head, dim].
extern "C" void attention_backward(const Problem* p, const void* of_output, float* of_query, float* of_pairs,
                                   Index parts, Index slots) {
    with_type(p->is_bf16, [&](auto number) {
        using T = decltype(number);
        in_parallel(p->heads * parts, [&](Index task) {
            Index part = task % parts;
            float* own = of_pairs + part * slots * 2 * p->heads * p->dim;
            for (Index block = part; block < p->blocks; block += parts)
                backward(Block<T>(*p, block, task / parts), (const T*)of_output, of_query, own);
        });
    });
}
