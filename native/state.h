/* The data that cache.c and the engines share: each layer's state, and a job's scratch space.
 *
 * A cached expert occupies a slot. Its priority decides when it is evicted, and each slot has a 32-bit key, taken from
 * the priority's leading bits, so that vector instructions can search many slots at once. */
#ifndef SERVECHECK_STATE_H
#define SERVECHECK_STATE_H

#include <float.h>
#include <string.h>

#include "cache.h"

#if FLT_EVAL_METHOD == 2 || defined(__FAST_MATH__)
#error "replay needs every float and double operation rounded on its own"
#endif
#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "records are read in place, which needs a little-endian machine"
#endif
#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_X86_ENGINES 1
#endif

#define SLOT_STEP 32u      /* arrays that SIMD reads are padded to a multiple of this */
#define PINNED 0x7FFFFFFFu /* a key above all real ones, for padding and for slots that must not be evicted */
#define NEVER UINT32_MAX

/* The expert with the lowest priority is evicted first. A score is never negative, so comparing its bits as an
   integer gives the same order as comparing the doubles. */
typedef union {
    uint64_t bits;
    double score;
} Priority;

typedef struct {
    uint32_t index, kept;
    const uint16_t *keep; /* NULL if the layer keeps every expert, in id order */
    uint64_t *counts;
    double weight;
    Priority *priority;  /* by expert, or by slot: see `scores_by_slot` */
    uint32_t *last_used; /* by expert */
    uint32_t *next_use;  /* Belady: [tokens][top_k], the next token that picks the same expert */

    uint32_t filled;
    uint16_t *resident; /* the expert in each slot; for all capacities at once, the stack of stack.c */
    uint32_t *slot;     /* by expert; an uncached expert gets the dummy slot `padded_slots` + expert */
    uint32_t *key;      /* by slot: the priority's leading bits. Equal keys are ordered by the full priority */
} Layer;

typedef struct {
    uint64_t priority;
    uint32_t expert;
} Ranked;

typedef struct {
    const Job *job;
    uint32_t padded_slots, id_bits, time_bits, key_shift;
    double growth;

    uint64_t *seen; /* by expert: the number (`stamp`) of the last record that contained it */
    uint64_t stamp;
    float *logits;
    uint16_t *kept_ids, *picks, *missed, *spare;
    uint32_t *victims;
    double *credits, *natural; /* by rank; `natural` is 1 for the first top_k and 0 after */
    uint32_t credits_for; /* the near-pick window that `credits` holds */
    Priority *saved;
    Ranked *carried;
    bool *picked; /* by expert */
} Work;

static inline uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }
static inline uint32_t padded(uint32_t count) { return (count + SLOT_STEP - 1) / SLOT_STEP * SLOT_STEP; }

static inline size_t token_stride(const Job *job) { return (size_t)job->layers * job->top_m * 2; }

static inline const uint16_t *record_at(const Job *job, uint32_t token, uint32_t layer) {
    return job->records + token * token_stride(job) + (size_t)layer * job->top_m * 2;
}

/* These policies update many scores per token. They store scores by slot instead of by expert, so that all keys can
   be recomputed in one pass over contiguous memory. */
static inline bool scores_by_slot(Policy policy) { return policy == POLICY_NEAR_PICK || policy == POLICY_INV_ROUTER; }

static inline uint32_t key_of_score(Priority priority) { return (uint32_t)(priority.bits >> 32); }

static inline bool evicted_before(const Layer *layer, Ranked a, Ranked b) {
    if (__builtin_expect(a.priority != b.priority, 1)) return a.priority < b.priority;
    uint32_t a_used = layer->last_used[a.expert], b_used = layer->last_used[b.expert];
    return a_used != b_used ? a_used < b_used : a.expert < b.expert;
}

/* Replays tokens [first, end) of a layer, or only checks them if `layer->priority` is NULL.
   Returns `end`, or the token of a bad record. */
typedef uint32_t Engine(Work *work, Layer *layer, uint32_t first, uint32_t end);
Engine engine_portable, engine_avx2, engine_avx512;

/* Moves a token's picks to the top of the layer's stack, and counts the depths at which they were found. */
void stack_update(Work *work, Layer *layer, const uint16_t *picks, uint32_t count, bool counted);

#endif
