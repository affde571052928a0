// XLA's handler that sorts integers, which XLA itself does by comparing them.
#include <type_traits>

#include "buffers.h"
#include "tasks/radix_sort.h"

namespace jembed {
namespace {

template <class Integer>
void SortIntegers(const Integer* keys, int64_t size, Integer* ascending, int32_t* order) {
  using Key = std::make_unsigned_t<Integer>;
  Integer low = keys[0], high = keys[0];
  for (int64_t i = 1; i < size; ++i) low = std::min(low, keys[i]), high = std::max(high, keys[i]);
  const Key least = low;
  auto items = Uninitialized<Keyed<Key>>(size);
  for (int32_t i = 0; i < size; ++i) items[i] = {static_cast<Key>(keys[i]) - least, i};
  RadixSort(items, size, static_cast<Key>(high) - least);
  for (int64_t i = 0; i < size; ++i) {
    ascending[i] = items[i].key + least;
    order[i] = items[i].payload;
  }
}

ffi::Error Sort(ffi::ThreadPool pool, ffi::AnyBuffer keys, ffi::Result<ffi::AnyBuffer> ascending,
                ffi::Result<Int32s> order) {
  return Guarded(pool, [&] {
    const int64_t size = SizeOf(keys);
    Require(size > 0 && size <= INT32_MAX && SizeOf(*order) == size &&
                ascending->size_bytes() == keys.size_bytes(),
            "a result for each of 1 to 2^31 - 1 keys");
    const auto sort_as = [&](auto type) {
      using Integer = decltype(type);
      SortIntegers(static_cast<const Integer*>(keys.untyped_data()), size,
                   static_cast<Integer*>(ascending->untyped_data()), order->typed_data());
    };
    switch (keys.element_type()) {
      case ffi::S32: return sort_as(int32_t{});
      case ffi::U32: return sort_as(uint32_t{});
      case ffi::S64: return sort_as(int64_t{});
      case ffi::U64: return sort_as(uint64_t{});
      default: Require(false, "keys of 32 or 64 bits");
    }
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jembed_sort, Sort,
                              BindThreads().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<Int32s>());

#pragma GCC visibility pop

}  // namespace jembed
