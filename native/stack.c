/* Computes all capacities in one pass with Mattson's stack algorithm: the experts are kept in an order such that the
 * cache of capacity c holds exactly the first c of them.
 *
 * A token's picks move to the top of the stack. The experts that they displace are carried downwards. At each depth, the
 * expert there is swapped with the best carried one if it would be evicted earlier, and each position that a pick
 * vacated is filled with a carried expert. The experts still carried past depth c are those that capacity c evicts.
 */
#include "state.h"

/* Inserts an expert into the carried list, which is sorted best first. It searches from the end, the likeliest place. */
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
    /* Temporarily give each pick priority 0, so that the quick priority test in the loop below never skips a pick. */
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
