// A lookup that Python calls on its own arrays, without XLA. See _direct.py.
//
// Even fetching an array's address costs Python more than a small lookup takes, so this is given the
// objects themselves. It uses four functions of Python's stable ABI, which _direct.py hands over so
// that the build needs none of Python's headers.
#include <cstddef>
#include <optional>
#include <vector>

#include "tasks/pooling.h"

namespace jembed {
namespace {

// Py_buffer.
struct Buffer {
  void *data, *owner;
  ptrdiff_t bytes, item_bytes;
  int is_read_only, rank;
  char* format;
  ptrdiff_t *shape, *strides, *suboffsets;
  void* internal;
};

struct Python {
  const void* none;
  int (*get_buffer)(void* object, Buffer* buffer, int flags);
  void (*release_buffer)(Buffer* buffer);
  void* (*save_thread)();
  void (*restore_thread)(void* state);
} python;

// Python's exception is set, and ctypes raises it.
struct NoBuffer {};

// The memory of a contiguous array, which stays where it is for as long as this lives.
class View {
 public:
  explicit View(void* object) {
    constexpr int kWithShape = 0x0008;
    if (object != python.none && python.get_buffer(object, &buffer_, kWithShape) != 0) throw NoBuffer();
  }
  View(const View&) = delete;
  ~View() {
    if (buffer_.owner) python.release_buffer(&buffer_);
  }

  bool is_given() const { return buffer_.owner; }
  int64_t size() const { return is_given() ? buffer_.bytes / buffer_.item_bytes : 0; }

  template <class T>
  T* DataOrNull(int64_t bytes) const {
    Require(!is_given() || buffer_.bytes == bytes, "arrays whose sizes agree");
    return static_cast<T*>(buffer_.data);
  }

  Matrix AsMatrix(Dtype dtype, int64_t width) const {
    Matrix matrix = {buffer_.data, dtype, 0, width};
    matrix.rows = buffer_.bytes / RowBytes(matrix);
    return matrix;
  }

  Integers AsIntegers() const {
    const bool is_wide = buffer_.item_bytes == 8;
    Require(size() <= INT32_MAX && (!is_given() || is_wide || buffer_.item_bytes == 4),
            "under 2^31 integers of 32 or 64 bits");
    return Integers(buffer_.data, size(), is_wide);
  }

 private:
  Buffer buffer_ = {};
};

struct WithoutTheGil {
  ~WithoutTheGil() { python.restore_thread(state); }
  void* const state = python.save_thread();
};

// As in _direct.py.
struct Binding {
  int64_t num_rows, width, padding_id, has_padding, is_pooled;
  Dtype table_dtype, out_dtype;
};
enum Status { kDone, kHasFault, kOutOfMemory, kBadCall };

}  // namespace

JEMBED_EXPORT void jembed_set_python(const Python* given) { python = *given; }

// Without offsets, a pooled lookup has a bag of the same size for each row of `out`.
JEMBED_EXPORT int jembed_look_up(const Binding* binding, void* table_array, void* ids_array,
                                 void* offsets_array, void* weights_array, void* out_array,
                                 void* counts_array, void* argmax_array) try {
  const View table(table_array), ids(ids_array), offsets(offsets_array), weights(weights_array);
  const View out(out_array), counts(counts_array), argmax(argmax_array);
  const WithoutTheGil unlocked;
  const Matrix result = out.AsMatrix(binding->out_dtype, binding->width);
  Integers bounds = offsets.AsIntegers();
  std::vector<int32_t> multiples;
  if (binding->is_pooled && !offsets.is_given()) {
    const int64_t bag_size = result.rows ? ids.AsIntegers().size() / result.rows : 0;
    multiples.resize(result.rows + 1);
    for (int64_t bag = 0; bag <= result.rows; ++bag) multiples[bag] = bag * bag_size;
    bounds = Integers(multiples.data(), multiples.size(), false);
  }
  const auto padding_id = binding->has_padding ? std::optional(binding->padding_id) : std::nullopt;
  Pooling pooling(table.AsMatrix(binding->table_dtype, binding->width),
                  Lookup(ids.AsIntegers(), bounds, binding->num_rows, padding_id), result);
  pooling.job.weights = weights.DataOrNull<float>(4 * ids.size());
  pooling.job.counts = counts.DataOrNull<int32_t>(4 * result.rows);
  pooling.job.argmax = argmax.DataOrNull<int32_t>(4 * result.rows * result.width);
  pooling.Run();
  return pooling.lookup.FirstFault(pooling.met_stray_id) ? kHasFault : kDone;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
} catch (...) {
  return kBadCall;
}

}  // namespace jembed
