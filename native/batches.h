/* Iterates over the batches that one pool sees. A forward pass covers a whole prompt or one decoded token, and has one
 * batch per layer: the distinct experts that its tokens pick in that layer. */
#ifndef SERVECHECK_BATCHES_H
#define SERVECHECK_BATCHES_H

#include "pool.h"

#define PREFETCH_RECORDS 8u

typedef struct {
    const PoolJob *job;
    uint32_t first_layer, layers; /* the layers that this pool serves */
    uint64_t *seen, stamp;        /* by expert: the number (`stamp`) of the last batch that contained it */
    uint16_t *room;               /* a buffer for 1 + experts ids */
    size_t ahead;                 /* the prefetch distance in bytes */
    uint32_t token, end_token, next_prompt;

    /* The current batch. */
    uint32_t layer;      /* counted from `first_layer` */
    const uint16_t *ids; /* distinct, in the order of their last picks */
    uint32_t count;
    uint64_t size;  /* the bytes of one expert */
    bool in_prompt;
} Batches;

static inline size_t pool_experts(const Batches *batches) { return (size_t)batches->layers * batches->job->experts; }

static inline size_t first_key(const Batches *batches) { return (size_t)batches->layer * batches->job->experts; }

static inline bool next_pass(Batches *batches) {
    const PoolJob *job = batches->job;
    batches->layer = 0;
    batches->token = batches->end_token;
    if (batches->token == job->tokens) return false;
    batches->in_prompt = batches->next_prompt < job->prompt_count && job->prompts[2 * batches->next_prompt] == batches->token;
    batches->end_token = batches->in_prompt ? job->prompts[2 * batches->next_prompt++ + 1] : batches->token + 1;
    return !*job->stop;
}

static inline __attribute__((always_inline)) bool next_batch(Batches *batches) {
    const PoolJob *job = batches->job;
    if (++batches->layer >= batches->layers && !next_pass(batches)) return false;
    uint32_t layer = batches->first_layer + batches->layer, experts = job->experts;
    uint64_t *seen = batches->seen, stamp = ++batches->stamp;
    uint16_t *last = batches->room + experts, *next = last;
    for (size_t token = batches->end_token; token-- > batches->token;) {
        const uint16_t *record = job->ids + (token * job->layers + layer) * job->stride;
        __builtin_prefetch((const void *)((uintptr_t)record + batches->ahead));
        for (size_t rank = job->top_k; rank--;) {
            uint16_t expert = *next = record[rank];
            if (expert >= experts) continue;
            next -= seen[expert] != stamp;
            seen[expert] = stamp;
        }
    }
    batches->ids = next + 1;
    batches->count = (uint32_t)(last - next);
    batches->size = job->sizes[layer];
    return true;
}

static inline void count_batch(const Batches *batches, uint32_t hits) {
    uint64_t *row = batches->job->counts + (size_t)(batches->first_layer + batches->layer) * POOL_FIELDS;
    row[batches->in_prompt ? POOL_PROMPT_LOOKUPS : POOL_DECODE_LOOKUPS] += batches->count;
    row[batches->in_prompt ? POOL_PROMPT_HITS : POOL_DECODE_HITS] += hits;
}

static inline void update_peak(const Batches *batches, uint64_t held_bytes) {
    uint64_t *row = batches->job->counts + (size_t)batches->first_layer * POOL_FIELDS;
    uint64_t *peak = row + (batches->in_prompt ? POOL_PROMPT_PEAK : POOL_DECODE_PEAK);
    if (held_bytes > *peak) *peak = held_bytes;
}

/* Each replays all batches of one pool, and returns false if it runs out of memory. */
bool pool_lru(Batches batches), pool_lfu(Batches batches), pool_belady(Batches batches);

#endif
