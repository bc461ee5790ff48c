/* Replays one layer, and validates each record on the way. This file is compiled once per instruction set, and the
 * including file must first define these primitives:
 *
 *   ids_valid       whether the ids are in range and distinct
 *   read_logits     converts fp16 logits to float, and returns whether they are finite and in descending order
 *   keys_of_scores  computes each slot's key from its score
 *   lowest_keys     the n lowest keys, in order. Equal keys may be listed once; if fewer than n remain, the rest is junk
 *   slots_up_to     lists the slots whose key is at most a limit; it may write a few entries past the end of the list
 *   sorted_slots    only if SORTS_SLOTS: the lower half of SLOT_STEP keys in order, optionally with each key's slot in
 *                   its lowest bits
 */

#define PREFETCH_TOKENS 8u
#define SCAN_STEP 14u

typedef struct {
    const uint16_t *ids;
    const float *logits;
    uint32_t count;
} Candidates;

KERNEL bool scored(Policy policy) { return policy >= POLICY_EMA && policy <= POLICY_INV_ROUTER; }

/* These are compile-time constants in each call, so the compiler generates specialised code for each combination. */
typedef struct {
    Policy policy;
    bool keyed; /* true for a cache of one capacity; false to compute all capacities with stack.c */
} Mode;

KERNEL bool by_slot(Mode mode) { return mode.keyed && scores_by_slot(mode.policy); }

KERNEL Priority *priority_of(const Layer *layer, Mode mode, size_t expert) {
    return layer->priority + (by_slot(mode) ? layer->slot[expert] : expert);
}

KERNEL Ranked ranked_at(const Layer *layer, Mode mode, uint32_t slot) {
    return (Ranked){priority_of(layer, mode, layer->resident[slot])->bits, layer->resident[slot]};
}

/* The first `wanted` candidates that the keep map keeps, with each id replaced by its position in the keep map. */
KERNEL Candidates keep_only(Work *work, const uint16_t *keep, Candidates all, uint32_t wanted, bool with_logits) {
    uint32_t count = 0;
    for (size_t rank = 0; rank < all.count && count < wanted; rank++) {
        uint16_t name = keep[all.ids[rank]];
        work->kept_ids[count] = name;
        if (with_logits) work->logits[count] = work->logits[rank];
        count += name != ABSENT;
    }
    return (Candidates){work->kept_ids, work->logits, count};
}

KERNEL float spread(const Job *job, float high, float low) {
    return high - low > job->min_spread ? high - low : job->min_spread;
}

/* Applies the bonus without sorting. A pick that gets the bonus always stays, and an uncached runner-up (a "spare")
 * never replaces a pick. So only one kind of swap is possible: the worst uncached pick is replaced by the best cached
 * spare, as long as the bonus lifts that spare above it. The chosen spares are protected from eviction and stored in
 * `work->picks`. Returns the number of swaps; the replaced picks are the last ones in `work->missed`. */
KERNEL uint32_t reroute(Work *work, const Layer *layer, Candidates candidates, uint32_t misses) {
    const Job *job = work->job;
    const float *logits = candidates.logits;
    const uint16_t *missed = work->missed;
    uint16_t *restrict spare = work->spare;
    uint32_t slots = work->padded_slots, swaps = 0;
    size_t spares = 0, rank = job->top_k;
    float bonus = job->lambda * spread(job, logits[0], logits[rank - 1]);
    for (; rank + SCAN_STEP <= candidates.count; rank += SCAN_STEP) {
#pragma GCC unroll 16
        for (size_t each = 0; each < SCAN_STEP; each++) {
            spare[spares] = (uint16_t)(rank + each);
            spares += layer->slot[candidates.ids[rank + each]] < slots;
        }
        if (spares >= misses || logits[rank + SCAN_STEP - 1] + bonus <= logits[missed[misses - 1 - spares]]) goto scanned;
    }
    for (; rank < candidates.count; rank++) {
        spare[spares] = (uint16_t)rank;
        spares += layer->slot[candidates.ids[rank]] < slots;
    }
scanned:
    for (uint32_t most = smaller((uint32_t)spares, misses); swaps < most; swaps++) {
        size_t leaving = missed[misses - 1 - swaps], coming = spare[swaps];
        if (leaving < job->top_j || logits[coming] + bonus <= logits[leaving]) break;
        work->picks[leaving] = candidates.ids[coming];
        layer->key[layer->slot[candidates.ids[coming]]] = PINNED;
    }
    return swaps;
}

/* On entry `work->victims` holds the lowest keys. On return it starts with the slots of the `wanted` experts to evict.
   If several slots share a key, their full priorities decide. */
KERNEL void find_victims(Work *work, const Layer *layer, Mode mode, uint32_t wanted) {
    uint32_t *victims = work->victims, slots = work->padded_slots;
    uint32_t found = slots_up_to(layer->key, slots, smaller(victims[wanted - 1], PINNED - 1), victims);
    if (__builtin_expect(found == wanted, 1)) return;
    if (found < wanted) found = slots_up_to(layer->key, slots, PINNED - 1, victims);
    for (uint32_t place = 0; place < wanted; place++) {
        uint32_t best = place;
        for (uint32_t other = place + 1; other < found; other++)
            if (evicted_before(layer, ranked_at(layer, mode, victims[other]), ranked_at(layer, mode, victims[best])))
                best = other;
        uint32_t slot = victims[best];
        victims[best] = victims[place];
        victims[place] = slot;
    }
}

/* A fast path for a cache of at most SLOT_STEP slots, which one sorting network can sort. If `named`, a key already
   contains its expert's id. Otherwise the slot number replaces the key's lowest bits, and this returns false if the
   remaining bits cannot tell the last expert to evict from the first one to keep. */
KERNEL bool sorted_victims(Work *work, const Layer *layer, uint32_t wanted, bool named) {
#ifdef SORTS_SLOTS
    if (work->padded_slots == SLOT_STEP && wanted < SLOT_STEP / 2) {
        sorted_slots(layer->key, !named, work->victims);
        return named || (work->victims[wanted - 1] ^ work->victims[wanted]) >= SLOT_STEP;
    }
#endif
    (void)work, (void)layer, (void)wanted, (void)named;
    return false;
}

KERNEL void move_to(const Layer *layer, Mode mode, size_t expert, size_t from, size_t to) {
    layer->slot[expert] = (uint32_t)to;
    if (by_slot(mode)) layer->priority[to] = layer->priority[from];
}

/* Loads the missed experts, first into free slots and then in place of evicted ones. */
KERNEL void admit(Work *work, Layer *layer, Mode mode, const uint16_t *ids, uint32_t misses) {
    size_t outside = work->padded_slots;
    while (layer->filled < work->job->capacity && misses) {
        uint16_t expert = layer->resident[layer->filled] = ids[work->missed[--misses]];
        layer->key[layer->filled] = PINNED;
        move_to(layer, mode, expert, outside + expert, layer->filled++);
    }
    if (!misses) return;
    /* For these policies a key that was not shifted is the full priority, whose lowest bits are the expert's id. */
    bool named = (mode.policy == POLICY_LRU || mode.policy == POLICY_BELADY) && !work->key_shift;
    uint32_t slot_mask = UINT32_MAX;
    if (sorted_victims(work, layer, misses, named)) {
        slot_mask = SLOT_STEP - 1;
    } else {
        lowest_keys(layer->key, work->padded_slots, misses, work->victims);
        if (!named) find_victims(work, layer, mode, misses);
    }
    for (size_t each = 0; each < misses; each++) {
        size_t found = work->victims[each], expert = ids[work->missed[each]];
        size_t victim = named ? found & ((1u << work->id_bits) - 1) : layer->resident[found & slot_mask];
        size_t slot = named ? layer->slot[victim] : found & slot_mask;
        move_to(layer, mode, victim, slot, outside + victim);
        move_to(layer, mode, expert, outside + expert, slot);
        layer->resident[slot] = (uint16_t)expert;
    }
}

KERNEL void grow_weight(const Work *work, Layer *layer, Mode mode) {
    layer->weight *= work->growth;
    if (layer->weight <= work->job->rescale_above) return;
    double scale = 1.0 / layer->weight;
    for (size_t expert = 0; expert < layer->kept; expert++) {
        priority_of(layer, mode, expert)->score *= scale;
        if (mode.keyed) layer->key[layer->slot[expert]] = key_of_score(*priority_of(layer, mode, expert));
    }
    layer->weight = 1.0;
}

KERNEL void credit_near_picks(Work *work, const Layer *layer, Mode mode, Candidates candidates) {
    const Job *job = work->job;
    uint32_t window = smaller(job->window, candidates.count), top_k = job->top_k;
    double *credits = work->credits, weight = layer->weight;
    if (work->credits_for != window) {
        for (uint32_t rank = 0; rank < smaller(top_k, window); rank++) credits[rank] = 1.0;
        for (int past = 0, spares = (int)window - (int)top_k; past < spares; past++)
            (credits + top_k)[past] = job->near_credit * (1.0 - (double)past / (double)spares);
        work->credits_for = window;
    }
#pragma GCC unroll 8
    for (size_t rank = 0; rank < window; rank++) priority_of(layer, mode, candidates.ids[rank])->score += credits[rank] * weight;
}

KERNEL void credit_by_logits(Work *work, const Layer *layer, Mode mode, Candidates candidates) {
    if (!candidates.count) return;
    const float *restrict logits = candidates.logits;
    double *restrict credits = work->credits, weight = layer->weight;
    float lowest = logits[candidates.count - 1], span = spread(work->job, logits[0], lowest);
    const double *restrict natural = work->natural;
    for (size_t rank = 0, whole_vectors = (candidates.count + 15) & ~15u; rank < whole_vectors; rank++)
        credits[rank] = ((double)((logits[rank] - lowest) / span) + natural[rank]) * weight;
#pragma GCC unroll 8
    for (size_t rank = 0; rank < candidates.count; rank++) priority_of(layer, mode, candidates.ids[rank])->score += credits[rank];
}

/* Updates the priority and key of a picked expert. For Belady, an expert that was picked only because of re-routing
   (not `natural`) keeps its old priority, since the look-ahead covers the recorded picks alone. */
KERNEL void touch(const Work *work, const Layer *layer, Mode mode, uint32_t token, size_t expert, size_t rank, bool natural) {
    Policy policy = mode.policy;
    if (scored(policy)) {
        layer->last_used[expert] = token + 1;
        if (policy != POLICY_EMA) return;
        layer->priority[expert].score += layer->weight;
        if (mode.keyed) layer->key[layer->slot[expert]] = key_of_score(layer->priority[expert]);
        return;
    }
    uint64_t priority = layer->priority[expert].bits;
    if (policy == POLICY_LRU) {
        priority = (uint64_t)(token + 1) << work->id_bits | expert;
    } else if (policy == POLICY_LFU) {
        priority = (priority | ((1ull << work->time_bits) - 1)) + 1 + (token + 1); /* count + 1, and the new time */
    } else if (natural) {
        uint32_t tokens = work->job->tokens, next = layer->next_use[(size_t)token * work->job->top_k + rank];
        priority = (uint64_t)(tokens - smaller(next, tokens)) << work->id_bits | expert;
    }
    layer->priority[expert].bits = priority;
    if (mode.keyed) layer->key[layer->slot[expert]] = (uint32_t)(priority >> work->key_shift);
}

/* Processes one token in a cache of one capacity. With re-routing, the final picks are left in `work->picks`. */
KERNEL void cache_update(Work *work, Layer *layer, Mode mode, Candidates candidates, uint32_t picks, bool reroutes, bool counted) {
    const uint16_t *ids = candidates.ids;
    size_t misses = 0, swaps = 0;
#pragma GCC unroll 2
    for (size_t rank = 0; rank < picks; rank++) {
        uint32_t slot = layer->slot[ids[rank]];
        layer->key[slot] = PINNED;
        work->missed[misses] = (uint16_t)rank;
        misses += slot >= work->padded_slots;
    }
    if (reroutes) {
        if (picks <= 16 && candidates.count >= 16)
            memcpy(work->picks, ids, 16 * sizeof *ids); /* a constant size compiles to one instruction */
        else
            memcpy(work->picks, ids, picks * sizeof *ids);
        if (misses && candidates.count > picks) swaps = reroute(work, layer, candidates, (uint32_t)misses);
        misses -= swaps;
    }
    admit(work, layer, mode, ids, (uint32_t)misses);
    if (counted) {
        layer->counts[COUNT_LOADS] += misses;
        layer->counts[COUNT_REROUTED] += swaps;
    }
}

KERNEL uint32_t replay(Work *shared_work, Layer *shared_layer, uint32_t first, uint32_t end, Mode mode, uint32_t top_k) {
    /* Work on local copies, so that the compiler need not reload their fields after each store through a pointer. */
    Job job = *shared_work->job;
    Work work = *shared_work;
    Layer layer = *shared_layer;
    work.job = &job;
    job.top_k = top_k;

    bool reroutes = mode.keyed && job.lambda > 0 && job.top_j < top_k;
    uint32_t wanted = reroutes || scores_by_slot(mode.policy) ? job.top_m : top_k;
    size_t stride = token_stride(&job), used = (size_t)job.top_m * (job.uses_logits ? 2 : 1);
    const uint16_t *record = record_at(&job, first, layer.index);
    uint32_t token = first;
    for (; token < end; token++, record += stride) {
        /* Past the block's end, the next record to be read belongs to the next layer. */
        uintptr_t ahead = (uintptr_t)record + 2 * PREFETCH_TOKENS * stride;
        if (end - token <= PREFETCH_TOKENS) ahead += 4 * (size_t)job.top_m - 2 * (end - first) * stride;
        for (size_t byte = 0; byte < 2 * used + 63; byte += 64) __builtin_prefetch((const void *)(ahead + byte));

        if (!ids_valid(&work, record, job.top_m, job.experts)) break;
        if (job.uses_logits && !read_logits(record + job.top_m, job.top_m, work.logits)) break;
        Candidates candidates = {record, work.logits, job.top_m};
        uint32_t picks = top_k;
        bool counted = token >= job.warmup;
        if (layer.keep) {
            candidates = keep_only(&work, layer.keep, candidates, wanted, job.uses_logits);
            picks = smaller(top_k, candidates.count);
            if (counted) layer.counts[COUNT_UNFILLED] += top_k - picks;
        }
        if (!layer.priority) continue;

        if (by_slot(mode)) keys_of_scores(layer.priority, work.padded_slots, layer.key);
        if (mode.keyed)
            cache_update(&work, &layer, mode, candidates, picks, reroutes, counted);
        else
            stack_update(shared_work, shared_layer, candidates.ids, picks, counted);

        if (scored(mode.policy)) grow_weight(&work, &layer, mode);
        const uint16_t *picked = reroutes ? work.picks : candidates.ids;
#pragma GCC unroll 2
        for (size_t rank = 0; rank < picks; rank++)
            touch(&work, &layer, mode, token, picked[rank], rank, picked[rank] == candidates.ids[rank]);
        if (mode.policy == POLICY_NEAR_PICK) credit_near_picks(&work, &layer, mode, candidates);
        if (mode.policy == POLICY_INV_ROUTER) credit_by_logits(&work, &layer, mode, candidates);
    }
    shared_work->stamp = work.stamp;
    shared_work->credits_for = work.credits_for;
    shared_layer->weight = layer.weight;
    if (mode.keyed) shared_layer->filled = layer.filled;
    return token;
}

ENTRY uint32_t ENGINE(Work *work, Layer *layer, uint32_t first, uint32_t end) {
    if (!work->job->capacity) return replay(work, layer, first, end, (Mode){work->job->policy, false}, work->job->top_k);
    switch (work->job->policy) {
    case POLICY_LRU: return replay(work, layer, first, end, (Mode){POLICY_LRU, true}, work->job->top_k);
    case POLICY_LFU: return replay(work, layer, first, end, (Mode){POLICY_LFU, true}, work->job->top_k);
    case POLICY_EMA: return replay(work, layer, first, end, (Mode){POLICY_EMA, true}, work->job->top_k);
    case POLICY_NEAR_PICK: return replay(work, layer, first, end, (Mode){POLICY_NEAR_PICK, true}, work->job->top_k);
    case POLICY_INV_ROUTER: return replay(work, layer, first, end, (Mode){POLICY_INV_ROUTER, true}, work->job->top_k);
    default: return replay(work, layer, first, end, (Mode){POLICY_BELADY, true}, work->job->top_k);
    }
}
