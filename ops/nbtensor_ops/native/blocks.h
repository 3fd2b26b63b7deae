/* A pool of aligned memory blocks, since fresh pages cost more than most kernels.
   Every function here runs under the GIL. */
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#define MIB ((size_t)1 << 20)
#define HUGE_PAGE (2 * MIB)
#define LARGEST_POOLED (128 * MIB)
#define IDLE_LIMIT (512 * MIB)
/* A miss trims the pool to this, so that idle blocks add little to the peak. */
#define IDLE_LIMIT_WHEN_GROWING (48 * MIB)
#define SIZE_CLASSES 256

typedef struct Block {
  void *memory;
  size_t size;
  int size_class; /* -1: too large to pool */
  struct Block *newer[2], *older[2]; /* links of the two lists below */
} Block;

enum { BY_AGE, BY_CLASS };
typedef struct { Block *newest, *oldest; } List;
static List idle, idle_in_class[SIZE_CLASSES];
static size_t idle_bytes, live_bytes, reuses;

static void list_push(List *list, Block *block, int link) {
  block->newer[link] = NULL;
  block->older[link] = list->newest;
  *(list->newest ? &list->newest->newer[link] : &list->oldest) = block;
  list->newest = block;
}

static void list_remove(List *list, Block *block, int link) {
  *(block->newer[link] ? &block->newer[link]->older[link] : &list->newest) = block->older[link];
  *(block->older[link] ? &block->older[link]->newer[link] : &list->oldest) = block->newer[link];
}

static void leave_pool(Block *block) {
  list_remove(&idle, block, BY_AGE);
  list_remove(&idle_in_class[block->size_class], block, BY_CLASS);
  idle_bytes -= block->size;
}

static void destroy_block(Block *block) {
  if (block->size >= HUGE_PAGE) munmap(block->memory, block->size);
  else free(block->memory);
  free(block);
}

static void trim_pool(size_t limit) {
  while (idle_bytes > limit) {
    Block *block = idle.oldest;
    leave_pool(block);
    destroy_block(block);
  }
}

/* Huge pages spare a TLB miss on nearly every row of an embedding table. */
static void *map_huge(size_t size) {
  char *start = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  size_t lead = -(uintptr_t)start % HUGE_PAGE;
  if (lead) munmap(start, lead);
  munmap(start + lead + size, HUGE_PAGE - lead);
#ifdef MADV_HUGEPAGE
  madvise(start + lead, size, MADV_HUGEPAGE);
#endif
  return start + lead;
}

static void *fresh_memory(size_t size) {
  void *memory;
  if (size >= HUGE_PAGE) return map_huge(size);
  return posix_memalign(&memory, 128, size) ? NULL : memory;
}

/* `size` is over 64 bytes. Sets *is_zero if the block is known to hold zeros. */
static Block *take_block(size_t size, int *is_zero) {
  int size_class = -1;
  if (size <= LARGEST_POOLED) { /* four classes to each doubling */
    int shift = 61 - __builtin_clzll(size - 1);
    size_t steps = ((size - 1) >> shift) + 1;
    size = steps << shift;
    size_class = 4 * shift + (int)steps - 5;
  } else {
    size = (size + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  }
  Block *block = size_class < 0 ? NULL : idle_in_class[size_class].newest;
  *is_zero = !block && size >= HUGE_PAGE;
  if (block) {
    leave_pool(block);
    reuses++;
  } else {
    trim_pool(IDLE_LIMIT_WHEN_GROWING);
    if (!(block = calloc(1, sizeof *block))) return NULL;
    if (!(block->memory = fresh_memory(size))) { /* idle blocks must not be why an allocation fails */
      trim_pool(0);
      block->memory = fresh_memory(size);
    }
    if (!block->memory) {
      free(block);
      return NULL;
    }
    block->size = size, block->size_class = size_class;
  }
  live_bytes += size;
  return block;
}

static void return_block(Block *block) {
  live_bytes -= block->size;
  if (block->size_class < 0) {
    destroy_block(block);
    return;
  }
  list_push(&idle, block, BY_AGE);
  list_push(&idle_in_class[block->size_class], block, BY_CLASS);
  idle_bytes += block->size;
  trim_pool(IDLE_LIMIT);
}
