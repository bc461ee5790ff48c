/* The driver: owns the memory, and walks the trace in an order that suits the processor's caches. */
#include <stdlib.h>

#include "state.h"

#ifdef HAVE_X86_ENGINES
#include <cpuid.h>
#endif

/* A layer's records lie a whole token apart. Taking a block of tokens through a group of layers reads each page
   while its address is still cached, and keeps the group's state close. */
#define BLOCK_TOKENS 256u
#define GROUP_LAYERS 16u
#define LOOK_AHEAD_BYTES (12u << 20) /* a group's, unless one layer needs more */
#define ALIGNMENT 64u

uint32_t cache_simd_bits(void) {
#ifdef HAVE_X86_ENGINES
    unsigned eax, ebx, ecx, edx;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
        __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C) && (ecx & bit_POPCNT)) {
        bool wide = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vpopcntdq") &&
                    __builtin_cpu_supports("gfni");
        return wide ? 512 : 256;
    }
#endif
    return 0;
}

static Engine *engine_for(const Job *job) {
#ifdef HAVE_X86_ENGINES
    uint32_t bits = smaller(job->simd_bits, cache_simd_bits());
    if (bits >= 256) return bits >= 512 ? engine_avx512 : engine_avx2;
#endif
    (void)job;
    return engine_portable;
}

/* Blocks that are freed together. Each is an allocation of its own, so that a sanitizer sees its bounds. */
typedef struct {
    void *blocks[16 + 5 * GROUP_LAYERS];
    size_t count;
    bool failed;
} Pool;

static void *zeroed(Pool *pool, size_t count, size_t size) {
    size_t bytes = (count * size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    void *block = pool->blocks[pool->count++] = aligned_alloc(ALIGNMENT, bytes);
    pool->failed |= !block;
    return block ? memset(block, 0, bytes) : NULL;
}

static void release(Pool *pool) {
    while (pool->count) free(pool->blocks[--pool->count]);
}

static uint32_t bits_for(uint32_t value) { return value ? 32 - (uint32_t)__builtin_clz(value) : 0; }

static Work new_work(Pool *pool, const Job *job) {
    Work work = {.job = job, .growth = 1.0 / job->decay, .credits_for = NEVER};
    work.padded_slots = padded(smaller(job->capacity, job->experts));
    work.id_bits = bits_for(job->experts - 1);
    work.time_bits = bits_for(job->tokens);
    /* 30 bits, to stay below PINNED. */
    uint32_t priority_bits = work.time_bits + (job->policy == POLICY_LFU ? work.time_bits : work.id_bits);
    work.key_shift = priority_bits > 30 ? priority_bits - 30 : 0;

    size_t ranks = padded(job->top_m);
    work.seen = zeroed(pool, job->experts, sizeof *work.seen);
    work.logits = zeroed(pool, ranks, sizeof *work.logits);
    work.kept_ids = zeroed(pool, ranks, sizeof *work.kept_ids);
    work.picks = zeroed(pool, ranks, sizeof *work.picks);
    work.missed = zeroed(pool, ranks, sizeof *work.missed);
    work.spare = zeroed(pool, ranks, sizeof *work.spare);
    work.credits = zeroed(pool, ranks, sizeof *work.credits);
    work.natural = zeroed(pool, ranks, sizeof *work.natural);
    for (size_t rank = 0; work.natural && rank < job->top_k; rank++) work.natural[rank] = 1.0;
    work.saved = zeroed(pool, ranks, sizeof *work.saved);
    work.picked = zeroed(pool, job->experts, sizeof *work.picked);
    work.victims = zeroed(pool, work.padded_slots + SLOT_STEP, sizeof *work.victims);
    work.carried = zeroed(pool, job->capacity ? 1 : job->experts, sizeof *work.carried);
    return work;
}

static Layer bare_layer(const Job *job, uint32_t index) {
    Layer layer = {.index = index, .kept = job->experts, .weight = 1.0, .counts = job->counts + index * row_length(job)};
    if (!job->keep) return layer;
    const uint16_t *keep = job->keep + (size_t)index * job->experts;
    for (uint32_t expert = 0; expert < job->experts; expert++) {
        layer.kept -= keep[expert] == ABSENT;
        if (keep[expert] != expert) layer.keep = keep;
    }
    return layer;
}

static Layer new_layer(Pool *pool, const Work *work, uint32_t index) {
    const Job *job = work->job;
    Layer layer = bare_layer(job, index);
    if (job->capacity >= layer.kept) return layer;
    size_t slots = work->padded_slots + job->experts;
    layer.priority = zeroed(pool, slots, sizeof *layer.priority);
    layer.last_used = zeroed(pool, job->experts, sizeof *layer.last_used);
    layer.slot = zeroed(pool, job->experts, sizeof *layer.slot);
    layer.resident = zeroed(pool, job->capacity ? job->capacity : job->experts, sizeof *layer.resident);
    layer.key = zeroed(pool, slots, sizeof *layer.key);
    if (pool->failed) return layer;
    for (uint32_t expert = 0; expert < job->experts; expert++) layer.slot[expert] = work->padded_slots + expert;
    for (uint32_t slot = 0; slot < work->padded_slots; slot++) {
        layer.key[slot] = PINNED;
        if (scores_by_slot(job->policy)) layer.priority[slot].bits = (uint64_t)PINNED << 32;
    }
    return layer;
}

/* Belady's look-ahead, from the last token back. It borrows `last_used`, and skips the ids that replay will refuse. */
static void look_ahead(const Job *job, Layer *group, uint32_t size) {
    const uint32_t top_k = job->top_k, top_m = job->top_m, experts = job->experts;
    for (Layer *layer = group; layer < group + size; layer++)
        if (layer->priority) memset(layer->last_used, 0xFF, experts * sizeof *layer->last_used);
    for (uint32_t token = job->tokens; token-- && !*job->stop;) {
        for (Layer *layer = group; layer < group + size; layer++) {
            if (!layer->priority) continue;
            const uint16_t *ids = record_at(job, token, layer->index), *keep = layer->keep;
            __builtin_prefetch(record_at(job, token - smaller(token, 4), layer->index));
            uint32_t *next = layer->next_use + (size_t)token * top_k, *upcoming = layer->last_used;
            if (!keep) {
                for (const uint16_t *id = ids; id < ids + top_k && *id < experts; id++) {
                    *next++ = upcoming[*id];
                    upcoming[*id] = token;
                }
                continue;
            }
            for (uint32_t rank = 0, picks = 0; picks < top_k && rank < top_m && ids[rank] < experts; rank++) {
                uint32_t expert = keep[ids[rank]];
                if (expert == ABSENT) continue;
                next[picks++] = upcoming[expert];
                upcoming[expert] = token;
            }
        }
    }
}

static Status replay_group(Engine *engine, Work *work, Layer *group, uint32_t size) {
    const Job *job = work->job;
    if (job->policy == POLICY_BELADY) look_ahead(job, group, size);
    for (uint32_t first = 0, end; first < job->tokens; first = end) {
        end = first + smaller(BLOCK_TOKENS, job->tokens - first);
        for (Layer *layer = group; layer < group + size; layer++) {
            if (*job->stop) return STATUS_STOPPED;
            if (engine(work, layer, first, end) != end) return STATUS_BAD_RECORD;
        }
    }
    return STATUS_DONE;
}

/* Replay meets bad records out of order. This finds the first in the file, whatever the grouping. */
static Outcome first_bad_record(Engine *engine, Work *work) {
    const Job *job = work->job;
    Outcome outcome = {STATUS_BAD_RECORD, job->tokens, 0};
    for (uint32_t index = job->first_layer; index < job->end_layer; index++) {
        Layer layer = bare_layer(job, index);
        uint32_t token = engine(work, &layer, 0, outcome.token);
        if (token < outcome.token) outcome = (Outcome){STATUS_BAD_RECORD, token, index};
    }
    return outcome;
}

Outcome cache_run(const Job *job) {
    Engine *engine = engine_for(job);
    Pool job_pool = {0}, group_pool = {0};
    Work work = new_work(&job_pool, job);
    uint32_t group_size = smaller(GROUP_LAYERS, job->end_layer - job->first_layer), *next_use = NULL;
    size_t picks = (size_t)job->tokens * job->top_k;
    if (job->policy == POLICY_BELADY) {
        size_t fitting = LOOK_AHEAD_BYTES / (picks * sizeof *next_use);
        group_size = smaller(group_size, fitting ? (uint32_t)fitting : 1);
        next_use = zeroed(&job_pool, group_size * picks, sizeof *next_use);
    }
    Outcome outcome = {.status = job_pool.failed ? STATUS_NO_MEMORY : STATUS_DONE};
    for (uint32_t first = job->first_layer; first < job->end_layer && outcome.status == STATUS_DONE; first += group_size) {
        Layer group[GROUP_LAYERS];
        uint32_t size = smaller(group_size, job->end_layer - first);
        for (uint32_t each = 0; each < size; each++) {
            group[each] = new_layer(&group_pool, &work, first + each);
            if (next_use) group[each].next_use = next_use + each * picks;
        }
        outcome.status = group_pool.failed ? STATUS_NO_MEMORY : replay_group(engine, &work, group, size);
        release(&group_pool);
    }
    if (outcome.status == STATUS_BAD_RECORD) outcome = first_bad_record(engine, &work);
    release(&job_pool);
    return outcome;
}
