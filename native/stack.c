/* Every capacity at once (Mattson's stack): the cache of capacity c holds the stack's first c experts.
 *
 * The picks go on top. The experts that they push out are carried down. Each place keeps the best of its own
 * expert and the carried ones, and each place that a pick has left takes one of them for good. So what is
 * carried past depth c is what the cache of capacity c evicts.
 */
#include "state.h"

/* The carried experts stand best first. A newcomer mostly belongs at the end. */
static inline void carry(const Layer *layer, Ranked *best, Ranked *end, Ranked newcomer) {
    for (; end > best && evicted_before(layer, end[-1], newcomer); end--) *end = end[-1];
    *end = newcomer;
}

void stack_update(Work *work, Layer *layer, const uint16_t *picks, uint32_t count, bool counted) {
    Priority *priority = layer->priority;
    uint16_t *stack = layer->resident;
    bool *picked = work->picked;
    uint32_t size = layer->filled, found = 0;
    uint64_t *hits = layer->counts + COUNT_FIELDS;
    Ranked *best = work->carried, *end = best;

    for (uint32_t each = 0; each < count; each++) picked[picks[each]] = true;
    for (uint32_t depth = 0; depth < smaller(count, size); depth++) {
        uint32_t expert = stack[depth];
        if (picked[expert]) {
            hits[depth] += counted;
            found++;
        } else {
            carry(layer, best, end++, (Ranked){priority[expert].bits, expert});
        }
    }
    /* With the lowest priority for now, a pick stops the search below without a test of its own. */
    for (uint32_t each = 0; each < count; each++) {
        work->saved[each] = priority[picks[each]];
        priority[picks[each]].bits = 0;
        stack[each] = picks[each];
    }
    for (uint32_t depth = count; depth < size && best < end; depth++) {
        Ranked here = {priority[stack[depth]].bits, stack[depth]};
        if (here.priority > best->priority) continue;
        if (picked[here.expert]) {
            hits[depth] += counted;
            found++;
            stack[depth] = (uint16_t)best++->expert;
        } else if (evicted_before(layer, here, *best)) {
            stack[depth] = (uint16_t)best++->expert;
            carry(layer, best, end++, here);
        }
    }
    if (size < count) size = count;
    while (best < end) stack[size++] = (uint16_t)best++->expert;
    layer->filled = size;
    if (counted) layer->counts[COUNT_LOADS] += count - found;
    for (uint32_t each = 0; each < count; each++) {
        priority[picks[each]] = work->saved[each];
        picked[picks[each]] = false;
    }
}
