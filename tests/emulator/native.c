// The interpreter's inner loops: the bytes of a load or store, and a matrix instruction's sums.
//
// `native.py` declares these types again. Python decodes each instruction into one of them, and
// words the faults. A wave's registers are an array of dwords, [register][lane].

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define FOR_ACTIVE(lane, exec) \
  for (uint64_t rest = exec, lane; rest && (lane = __builtin_ctzll(rest), 1); rest &= rest - 1)

enum { OUTSIDE = -1, UNFINISHED_WRITE = -2, UNFINISHED_USE = -3, YET_TO_LAND = -4 };

// ---- Registers -------------------------------------------------------------------------------

typedef struct {
  int lanes, is_store, is_direct;
  int address, address_bytes;  // the register with each lane's address, and 0, 4 or 8
  int size;                    // the bytes that a lane moves in each part
  int parts, offsets[2], data[2];  // ds_read2 and ds_write2 have two offsets and two registers
  int first, filled, is_signed;    // under a dword: its byte in the register, and how it extends
  int banks, group_size;           // LDS serves one group of lanes in a cycle
  uint8_t lane_order[64];          // group after group
} Access;

static inline void deliver(const Access *a, uint32_t *registers, int part, int lane,
                           const uint8_t *bytes) {
  uint32_t *word = registers + a->data[part] * a->lanes + lane;
  if (a->size >= 4) {
    for (int i = 0; i < a->size; i += 4, word += a->lanes) memcpy(word, bytes + i, 4);
    return;
  }
  int32_t value = a->size == 1 ? bytes[0] : bytes[0] | bytes[1] << 8;
  if (a->is_signed) value = a->size == 1 ? (int8_t)value : (int16_t)value;
  if (a->filled == 4) *word = value;
  else memcpy((uint8_t *)word + a->first, &value, 2);
}

static inline void collect(const Access *a, const uint32_t *registers, int part, int lane,
                           uint8_t *bytes) {
  const uint32_t *word = registers + a->data[part] * a->lanes + lane;
  for (int i = 0; i < a->size; i += 4, word += a->lanes) {
    uint32_t value = *word >> 8 * a->first;
    memcpy(bytes + i, &value, 4);
  }
}

static inline uint64_t address_of(const Access *a, const uint32_t *registers, int lane) {
  const uint32_t *word = registers + a->address * a->lanes + lane;
  return a->address_bytes == 8 ? word[0] | (uint64_t)word[a->lanes] << 32
         : a->address_bytes    ? word[0]
                               : 0;
}

// ---- Global memory ---------------------------------------------------------------------------

typedef struct {
  int64_t start, size;
  uint8_t *data;
  uint32_t *writers, *readers;  // for each byte: the last write's number, and the next read's
  int is_written;
} Allocation;

typedef struct {
  Allocation *allocations;
  int count;
  uint32_t first_own;  // accesses with lower numbers are other workgroups'
  int64_t low, high, bytes;  // what the last access spanned, and moved
  uint32_t rivals[2048];     // other workgroups' accesses that the last one must be ordered after
} Global;

// The pages stay virtual until they are touched, as most of a tensor of many GiB is not.
int track(Allocation *allocation) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  allocation->writers = mmap(0, 8 * allocation->size, PROT_READ | PROT_WRITE, flags, -1, 0);
  allocation->readers = allocation->writers + allocation->size;
  return allocation->writers != MAP_FAILED;
}

void untrack(Allocation *allocation) { munmap(allocation->writers, 8 * allocation->size); }

static inline int noted(Global *g, int rivals, uint32_t number) {
  if (!number || number >= g->first_own) return rivals;
  for (int i = rivals; i--;)
    if (g->rivals[i] == number) return rivals;
  return g->rivals[rivals] = number, rivals + 1;
}

// Returns the number of rivals. `records` is a buffer descriptor's size, or -1 if there is none.
int global_access(Global *g, const Access *a, uint32_t *registers, uint64_t exec, int64_t base,
                  int64_t records, uint32_t number) {
  int64_t starts[64], low = INT64_MAX, high = INT64_MIN;
  int lengths[64], rivals = 0;
  g->bytes = 0;
  FOR_ACTIVE(lane, exec) {
    int64_t offset = address_of(a, registers, lane) + a->offsets[0], length = a->size;
    if (records >= 0) {  // each dword is checked alone, and must fit whole
      offset = (uint32_t)offset;
      if (offset + length > records) length = records > offset ? (records - offset) & ~3 : 0;
    }
    int64_t start = starts[lane] = (uint64_t)base + offset;
    g->bytes += lengths[lane] = length;
    if (length && start < low) low = start;
    if (length && start + length > high) high = start + length;
  }
  g->low = g->bytes ? low : base, g->high = high;

  Allocation *in = g->allocations, *end = in + g->count;
  while (in < end && g->bytes && (low < in->start || high > in->start + in->size)) in++;
  if (in == end) return OUTSIDE;
  in->is_written |= a->is_store && g->bytes;

  FOR_ACTIVE(lane, exec) {
    uint8_t bytes[64];
    int length = lengths[lane];
    int64_t at = length ? starts[lane] - in->start : 0;
    uint32_t *writers = in->writers + at, *readers = in->readers + at;
    uint8_t *data = in->data + at;
    if (a->is_store) {
      collect(a, registers, 0, lane, bytes);
      for (int i = 0; i < length; i++) {
        // Overlapping tiles store the same bits, in either order.
        if (data[i] != bytes[i]) rivals = noted(g, rivals, writers[i]);
        rivals = noted(g, rivals, readers[i]);
        data[i] = bytes[i], writers[i] = number, readers[i] = 0;
      }
      continue;
    }
    for (int i = 0; in->is_written && i < length; i++) rivals = noted(g, rivals, writers[i]);
    for (int i = 0; i < length; i++) readers[i] = readers[i] ? readers[i] : number;
    if (length < a->size) data = memcpy(memset(bytes, 0, sizeof bytes), data, length);
    deliver(a, registers, 0, lane, data);
  }
  return rivals;
}

// ---- Scratch ---------------------------------------------------------------------------------

// Returns the end of an access that leaves a lane's `size` bytes, or else 0.
int64_t scratch_access(uint8_t *data, int size, const Access *a, uint32_t *registers,
                       uint64_t exec, uint32_t base) {
  FOR_ACTIVE(lane, exec) {
    int64_t start = (uint32_t)(base + address_of(a, registers, lane) + a->offsets[0]);
    if (start + a->size > size) return start + a->size;
    uint8_t bytes[16], *place = data + lane * size + start;
    if (a->is_store) collect(a, registers, 0, lane, bytes), memcpy(place, bytes, a->size);
    else deliver(a, registers, 0, lane, place);
  }
  return 0;
}

// ---- LDS -------------------------------------------------------------------------------------

typedef struct {
  int64_t size, fault;  // `fault` is the byte that the last refusal was about
  uint8_t *data, *awaited;      // for each byte: the direct loads that have yet to land there
  uint32_t *readers, *writers;  // for each byte: a bit for each wave whose access is unordered
} Lds;

#define FOR_PLACES(start, a, addresses, exec)           \
  for (int part = 0; part < (a)->parts; part++)         \
    FOR_ACTIVE(lane, exec)                              \
  for (int64_t start = (uint32_t)((addresses)[lane] + (a)->offsets[part]), once = 1; once; once = 0)

// A group takes as many cycles as its busiest bank has different addresses.
static int conflicts(const Access *a, const uint32_t *addresses, uint64_t exec) {
  int shift = a->size <= 4 ? 2 : a->size == 8 ? 3 : 4, slots = a->banks * 4 >> shift, extra = 0;
  uint32_t misaligned = a->size == 12 ? 15 : a->size - 1;
  for (int part = 0; part < a->parts; part++) {
    for (int first = 0; first < a->lanes; first += a->group_size) {
      uint32_t seen[64][64];
      uint8_t counts[64] = {0};
      int most = 1, alone = 0;
      for (int i = first; i < first + a->group_size; i++) {
        int lane = a->lane_order[i];
        if (!(exec >> lane & 1)) continue;
        uint32_t address = addresses[lane] + a->offsets[part], unit = address >> shift;
        alone += (address & misaligned) != 0;  // such a lane gets a cycle to itself
        int slot = unit & (slots - 1), n = 0;
        while (n < counts[slot] && seen[slot][n] != unit) n++;
        if (n == counts[slot]) seen[slot][counts[slot]++] = unit;
        if (counts[slot] > most) most = counts[slot];
      }
      extra += (alone > most ? alone : most) - 1;
    }
  }
  return extra;
}

// Returns the cycles lost to bank conflicts, or a refusal.
int lds_access(Lds *lds, const Access *a, const uint32_t *addresses, uint64_t exec, int wave,
               uint32_t *registers) {
  uint32_t me = 1u << wave;
  int size = a->size;
  FOR_PLACES(start, a, addresses, exec) {
    lds->fault = start;
    if (start + size > lds->size) return OUTSIDE;
    uint32_t *readers = lds->readers + start, *writers = lds->writers + start;
    uint8_t *data = lds->data + start, *awaited = lds->awaited + start, bytes[16];
    if (!a->is_store) {
      for (int i = 0; i < size; i++) {
        if (awaited[i]) return lds->fault += i, YET_TO_LAND;
        if (writers[i] && !(writers[i] & me)) return lds->fault += i, UNFINISHED_WRITE;
        readers[i] |= me;
      }
      deliver(a, registers, part, lane, data);
      continue;
    }
    collect(a, registers, part, lane, bytes);
    for (int i = 0; i < size; i++) {
      if (awaited[i] && !a->is_direct) return lds->fault += i, YET_TO_LAND;
      int is_copy = writers[i] && data[i] == bytes[i];  // two waves may copy the same element
      if ((readers[i] | writers[i]) & ~me && !is_copy) return lds->fault += i, UNFINISHED_USE;
      data[i] = bytes[i], writers[i] |= me, awaited[i] += a->is_direct;
    }
  }
  return a->is_direct ? 0 : conflicts(a, addresses, exec);
}

// Marks an access again after a barrier, which it was not finished by.
void lds_mark(Lds *lds, const Access *a, const uint32_t *addresses, uint64_t exec, int wave) {
  uint32_t *marks = a->is_store ? lds->writers : lds->readers;
  int size = a->size;
  FOR_PLACES(start, a, addresses, exec)
    for (int i = 0; i < size; i++) marks[start + i] |= 1u << wave;
}

void lds_land(Lds *lds, const Access *a, const uint32_t *addresses, uint64_t exec) {
  uint8_t *awaited = lds->awaited;
  int size = a->size;
  FOR_PLACES(start, a, addresses, exec)
    for (int i = 0; i < size; i++) awaited[start + i]--;
}

int lds_touches(const Access *a, const uint32_t *addresses, uint64_t exec, int64_t low,
                int64_t high) {
  FOR_PLACES(start, a, addresses, exec)
    if (start < high && low < start + a->size) return 1;
  return 0;
}

// ---- Matrix instructions ---------------------------------------------------------------------

typedef struct {
  int bytes;            // of an element. One of 4 or 8 is a float, and a narrower one is a code.
  const float *values;  // of each code
  const int *places;    // of the elements, [K][row], counted in elements from the first register
} Factor;

typedef struct {
  int size, depth, lanes;
  int kind;     // of C and D: 'f' is f32, 'd' is f64 and 'i' is i32
  int flushes;  // subnormals in C and D
  Factor a, b;
  const int *places;  // of C's and D's first dwords, [row][column]
} Product;

static void widen(const Factor *f, const void *from, int count, double *to) {
  const int *at = f->places;
  const float *values = f->values;
  if (f->bytes == 1) for (int i = 0; i < count; i++) to[i] = values[((uint8_t *)from)[at[i]]];
  if (f->bytes == 2) for (int i = 0; i < count; i++) to[i] = values[((uint16_t *)from)[at[i]]];
  if (f->bytes == 4) for (int i = 0; i < count; i++) to[i] = ((float *)from)[at[i]];
  if (f->bytes == 8) for (int i = 0; i < count; i++) to[i] = ((double *)from)[at[i]];
}

static inline double flushed(const Product *p, double x) {
  return p->flushes && __builtin_fabs(x) < 0x1p-126 ? 0 : x;
}

void multiply_add(const Product *p, const void *a_at, const void *b_at, const uint32_t *c,
                  uint32_t *d) {
  double a[2048], b[2048], sums[1024];
  int size = p->size, count = size * size;
  widen(&p->a, a_at, size * p->depth, a);
  widen(&p->b, b_at, size * p->depth, b);
  for (int row = 0; row < size; row++) {
    for (int left = 0; left < size; left += 16) {
      double run[16] = {0};
      for (int k = 0; k < p->depth; k++)
        for (int j = 0; j < 16; j++) run[j] += a[k * size + row] * b[k * size + left + j];
      memcpy(sums + row * size + left, run, sizeof run);
    }
  }

  union { uint32_t words[2]; float f; double d; } x[1024];  // D may overlap C
  const int *at = p->places;
  for (int i = 0; i < count; i++) x[i].words[0] = c[at[i]];
  if (p->kind == 'f')
    for (int i = 0; i < count; i++) x[i].f = flushed(p, sums[i] + flushed(p, x[i].f));
  if (p->kind == 'i')
    for (int i = 0; i < count; i++) x[i].words[0] += (int64_t)sums[i];
  if (p->kind == 'd') {
    for (int i = 0; i < count; i++) x[i].words[1] = c[at[i] + p->lanes], x[i].d += sums[i];
    for (int i = 0; i < count; i++) d[at[i] + p->lanes] = x[i].words[1];
  }
  for (int i = 0; i < count; i++) d[at[i]] = x[i].words[0];
}
