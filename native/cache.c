/* Allocates the simulator's memory, and feeds the trace to an engine in an order that suits the CPU's caches. */
#include <stdlib.h>

#include "state.h"

#ifdef HAVE_X86_ENGINES
#include <cpuid.h>
#endif

/* In the file, two consecutive records of one layer are a whole token apart. So a block of tokens is replayed through
   a group of layers before moving on: each page is then read while it is still in the TLB, and the state of the
   group's layers stays in the CPU cache. */
#define BLOCK_TOKENS 256u
#define GROUP_LAYERS 16u
#define LOOK_AHEAD_BYTES (12u << 20) /* Belady's memory per group, unless a single layer needs more */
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

/* Memory blocks that are freed together. Each is a separate allocation, so that a sanitizer can check its bounds. */
typedef struct {
    void *blocks[16 + 5 * GROUP_LAYERS];
    size_t count;
    bool failed;
} Arena;

static void *zeroed(Arena *arena, size_t count, size_t size) {
    size_t bytes = (count * size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    void *block = arena->blocks[arena->count++] = aligned_alloc(ALIGNMENT, bytes);
    arena->failed |= !block;
    return block ? memset(block, 0, bytes) : NULL;
}

static void release(Arena *arena) {
    while (arena->count) free(arena->blocks[--arena->count]);
}

static uint32_t bits_for(uint32_t value) { return value ? 32 - (uint32_t)__builtin_clz(value) : 0; }

static Work new_work(Arena *arena, const Job *job) {
    Work work = {.job = job, .growth = 1.0 / job->decay, .credits_for = NEVER};
    work.padded_slots = padded(smaller(job->capacity, job->experts));
    work.id_bits = bits_for(job->experts - 1);
    work.time_bits = bits_for(job->tokens);
    /* A key is the priority shifted down to at most 30 bits, so that it is always below PINNED. */
    uint32_t priority_bits = work.time_bits + (job->policy == POLICY_LFU ? work.time_bits : work.id_bits);
    work.key_shift = priority_bits > 30 ? priority_bits - 30 : 0;

    size_t ranks = padded(job->top_m);
    work.seen = zeroed(arena, job->experts, sizeof *work.seen);
    work.logits = zeroed(arena, ranks, sizeof *work.logits);
    work.kept_ids = zeroed(arena, ranks, sizeof *work.kept_ids);
    work.picks = zeroed(arena, ranks, sizeof *work.picks);
    work.missed = zeroed(arena, ranks, sizeof *work.missed);
    work.spare = zeroed(arena, ranks, sizeof *work.spare);
    work.credits = zeroed(arena, ranks, sizeof *work.credits);
    work.natural = zeroed(arena, ranks, sizeof *work.natural);
    for (size_t rank = 0; work.natural && rank < job->top_k; rank++) work.natural[rank] = 1.0;
    work.saved = zeroed(arena, ranks, sizeof *work.saved);
    work.picked = zeroed(arena, job->experts, sizeof *work.picked);
    work.victims = zeroed(arena, work.padded_slots + SLOT_STEP, sizeof *work.victims);
    work.carried = zeroed(arena, job->capacity ? 1 : job->experts, sizeof *work.carried);
    return work;
}

static Layer layer_without_cache(const Job *job, uint32_t index) {
    Layer layer = {.index = index, .kept = job->experts, .weight = 1.0, .counts = job->counts + index * row_length(job)};
    if (!job->keep) return layer;
    const uint16_t *keep = job->keep + (size_t)index * job->experts;
    for (uint32_t expert = 0; expert < job->experts; expert++) {
        layer.kept -= keep[expert] == ABSENT;
        if (keep[expert] != expert) layer.keep = keep;
    }
    return layer;
}

static Layer new_layer(Arena *arena, const Work *work, uint32_t index) {
    const Job *job = work->job;
    Layer layer = layer_without_cache(job, index);
    if (job->capacity >= layer.kept) return layer;
    size_t slots = work->padded_slots + job->experts;
    layer.priority = zeroed(arena, slots, sizeof *layer.priority);
    layer.last_used = zeroed(arena, job->experts, sizeof *layer.last_used);
    layer.slot = zeroed(arena, job->experts, sizeof *layer.slot);
    layer.resident = zeroed(arena, job->capacity ? job->capacity : job->experts, sizeof *layer.resident);
    layer.key = zeroed(arena, slots, sizeof *layer.key);
    if (arena->failed) return layer;
    for (uint32_t expert = 0; expert < job->experts; expert++) layer.slot[expert] = work->padded_slots + expert;
    for (uint32_t slot = 0; slot < work->padded_slots; slot++) {
        layer.key[slot] = PINNED;
        if (scores_by_slot(job->policy)) layer.priority[slot].bits = (uint64_t)PINNED << 32;
    }
    return layer;
}

/* For Belady: walks the trace backwards to find when each pick is next used. `last_used` serves as scratch space.
   Out-of-range ids are skipped here, and reported by the replay. */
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

/* The replay does not visit records in file order. This finds the invalid record that comes first in the file. */
static Outcome first_bad_record(Engine *engine, Work *work) {
    const Job *job = work->job;
    Outcome outcome = {STATUS_BAD_RECORD, job->tokens, 0};
    for (uint32_t index = job->first_layer; index < job->end_layer; index++) {
        Layer layer = layer_without_cache(job, index);
        uint32_t token = engine(work, &layer, 0, outcome.token);
        if (token < outcome.token) outcome = (Outcome){STATUS_BAD_RECORD, token, index};
    }
    return outcome;
}

Outcome cache_run(const Job *job) {
    Engine *engine = engine_for(job);
    Arena job_arena = {0}, group_arena = {0};
    Work work = new_work(&job_arena, job);
    uint32_t group_size = smaller(GROUP_LAYERS, job->end_layer - job->first_layer), *next_use = NULL;
    size_t picks = (size_t)job->tokens * job->top_k;
    if (job->policy == POLICY_BELADY) {
        size_t fitting = LOOK_AHEAD_BYTES / (picks * sizeof *next_use);
        group_size = smaller(group_size, fitting ? (uint32_t)fitting : 1);
        next_use = zeroed(&job_arena, group_size * picks, sizeof *next_use);
    }
    Outcome outcome = {.status = job_arena.failed ? STATUS_NO_MEMORY : STATUS_DONE};
    for (uint32_t first = job->first_layer; first < job->end_layer && outcome.status == STATUS_DONE; first += group_size) {
        Layer group[GROUP_LAYERS];
        uint32_t size = smaller(group_size, job->end_layer - first);
        for (uint32_t each = 0; each < size; each++) {
            group[each] = new_layer(&group_arena, &work, first + each);
            if (next_use) group[each].next_use = next_use + each * picks;
        }
        outcome.status = group_arena.failed ? STATUS_NO_MEMORY : replay_group(engine, &work, group, size);
        release(&group_arena);
    }
    if (outcome.status == STATUS_BAD_RECORD) outcome = first_bad_record(engine, &work);
    release(&job_arena);
    return outcome;
}
