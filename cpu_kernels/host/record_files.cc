// The inner loops of the SSD store, whose files docs/formats.md describes.
// Only the SSD store of jembed/offload/stores calls them.
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <vector>

#include "crc32c.h"
#include "host_exports.h"
#include "host_threads.h"
#include "place_index.h"

// The portable wheel is built with headers that are older than Linux 4.14, which has these.
#if defined(__linux__) && !defined(RWF_NOWAIT)
#if !defined(SYS_preadv2) && defined(__x86_64__)
#define SYS_preadv2 327
#elif !defined(SYS_preadv2) && defined(__aarch64__)
#define SYS_preadv2 286
#endif
#if defined(SYS_preadv2)
#define RWF_NOWAIT 8
#endif
#endif

namespace jembed {

// A place is a segment's position in the store's array of these, and then a slot of its file.
struct Segment {
  int64_t number, length, salt, size, num_live;
  uint8_t* live_bits;
};

// The first thing that went wrong in a call: an errno, or one of the codes below.
struct Failure {
  std::atomic<int64_t> code;
  int64_t number;
};

namespace {

constexpr int kSlotBits = 24;
constexpr int64_t kSlotMask = (int64_t{1} << kSlotBits) - 1;
constexpr int64_t kChecksumBytes = 4, kFrameBytes = kChecksumBytes + 8;
constexpr int64_t kCutShort = -1, kBadChecksum = -2, kWouldWait = -3;
constexpr int64_t kBufferBytes = 128 << 10;
// Copying a gap of this size costs about as much as one more system call.
constexpr int64_t kGapBytes = 2048;

void Fail(Failure* failure, int64_t code, int64_t number) {
  if (int64_t none = 0; failure->code.compare_exchange_strong(none, code)) failure->number = number;
}

// The salt and the slot tie it to its place, so that a record from elsewhere does not pass.
uint32_t ChecksumOf(const uint8_t* entry, const Segment& segment, int64_t slot) {
  return Crc32c(entry + kChecksumBytes, 8 + segment.length) ^ (segment.salt + slot);
}

// Keeps one file open at a time, so that a store of any size needs few descriptors.
class Reader {
 public:
  explicit Reader(const char* folder) : folder_(folder) {}
  ~Reader() { Close(); }

  // Returns a code for Failure, or 0. Unless it `may_wait` for the disk, it only asks for the data.
  int64_t Read(int64_t number, uint8_t* data, int64_t size, int64_t offset, bool may_wait) {
    if (number != number_ && !Open(number)) return errno;
#if defined(__linux__) && defined(__LP64__) && defined(RWF_NOWAIT)
    if (!may_wait && can_ask_) {
      const iovec whole = {data, static_cast<size_t>(size)};
      // libc's wrapper makes the call a point of cancellation, which costs a tenth of its time.
      const ssize_t count = syscall(SYS_preadv2, file_, &whole, 1L, offset, 0L, RWF_NOWAIT);
      if (count == size) return 0;
      can_ask_ = count >= 0 || errno == EAGAIN;
      if (can_ask_) {
        posix_fadvise(file_, offset, size, POSIX_FADV_WILLNEED);
        return kWouldWait;
      }
    }
#endif
    for (int64_t done = 0; done < size;) {
      const ssize_t count = pread(file_, data + done, size - done, offset + done);
      if (count == 0) return kCutShort;
      if (count < 0 && errno != EINTR) return errno;
      done += std::max<int64_t>(count, 0);
    }
    return 0;
  }

 private:
  bool Open(int64_t number) {
    Close();
    char path[8192];
    std::snprintf(path, sizeof path, "%s/%lld.records", folder_, static_cast<long long>(number));
    do file_ = open(path, O_RDONLY | O_CLOEXEC);
    while (file_ < 0 && errno == EINTR);
#if defined(O_NOATIME)
    // Otherwise each read looks at the clock. Only the file's owner may ask for this.
    if (file_ >= 0) fcntl(file_, F_SETFL, O_NOATIME);
#endif
    number_ = file_ < 0 ? -1 : number;
    return file_ >= 0;
  }

  void Close() {
    if (file_ >= 0) close(file_);
    file_ = -1;
  }

  const char* folder_;
  int64_t number_ = -1;
  int file_ = -1;
  [[maybe_unused]] bool can_ask_ = true;
};

struct Request {
  int64_t place, index;
};

struct Reading {
  const char* folder;
  const Segment* segments;
  int64_t* keys;
  bool are_keys_known;
  uint8_t* data;
  int64_t width;
  int32_t* lengths;
  Failure* failure;

  // Requests in the order of their places. Returns how many would wait, and moves those to the front.
  int64_t Run(Request* requests, int64_t n, bool may_wait) const {
    Reader reader(folder);
    std::vector<uint8_t> buffer;
    int64_t waiting = 0;
    for (int64_t start = 0, end; start < n && !failure->code; start = end) {
      const int64_t first = requests[start].place;
      const Segment& segment = segments[first >> kSlotBits];
      const int64_t stride = kFrameBytes + segment.length;
      for (end = start + 1; end < n; ++end) {
        const int64_t place = requests[end].place;
        if ((place ^ first) >> kSlotBits || (place - first + 1) * stride > kBufferBytes) break;
        if ((place - requests[end - 1].place - 1) * stride > kGapBytes) break;
      }
      const size_t size = (requests[end - 1].place - first + 1) * stride;
      if (buffer.size() < size) buffer.resize(size);
      const int64_t offset = (first & kSlotMask) * stride;
      int64_t code = reader.Read(segment.number, buffer.data(), size, offset, may_wait);
      for (int64_t i = start; i < end; ++i) {
        const uint8_t* entry = buffer.data() + (requests[i].place - first) * stride;
        if (code == kWouldWait) requests[waiting++] = requests[i];
        if (code == 0 && !Deliver(entry, segment, requests[i])) code = kBadChecksum;
      }
      if (code != 0 && code != kWouldWait) Fail(failure, code, segment.number);
    }
    return waiting;
  }

  bool Deliver(const uint8_t* entry, const Segment& segment, Request request) const {
    uint32_t checksum;
    int64_t key;
    std::memcpy(&checksum, entry, kChecksumBytes);
    std::memcpy(&key, entry + kChecksumBytes, 8);
    if (checksum != ChecksumOf(entry, segment, request.place & kSlotMask)) return false;
    if (!are_keys_known) keys[request.index] = key;
    lengths[request.index] = std::min(segment.length, width);
    std::memcpy(data + request.index * width, entry + kFrameBytes, lengths[request.index]);
    return key == keys[request.index];
  }

  // The disk gets all of a part's requests before the first is waited for.
  void RunAll(std::vector<Request>& requests, int64_t least) const {
    InParts(requests.size(), least, [&](int64_t start, int64_t end) {
      Request* own = requests.data() + start;
      if (!Allocating([&] { Run(own, Run(own, end - start, !are_keys_known), true); })) {
        Fail(failure, ENOMEM, 0);
      }
    });
  }
};

// A radix sort, which skips the digits that all places share.
void SortByPlace(std::vector<Request>& requests) {
  constexpr int kDigitBits = 8, kMask = (1 << kDigitBits) - 1;
  int64_t differing = 0;
  for (const Request& request : requests) differing |= request.place ^ requests[0].place;
  std::vector<Request> sorted(requests.size());
  for (int shift = 0; differing >> shift; shift += kDigitBits) {
    if (!(differing >> shift & kMask)) continue;
    size_t starts[kMask + 2] = {};
    for (const Request& request : requests) ++starts[(request.place >> shift & kMask) + 1];
    for (int digit = 0; digit < kMask; ++digit) starts[digit + 1] += starts[digit];
    for (const Request& request : requests) sorted[starts[request.place >> shift & kMask]++] = request;
    requests.swap(sorted);
  }
}

void SetLive(Segment* segments, int64_t place, bool is_live) {
  if (place == kAbsent) return;
  Segment& segment = segments[place >> kSlotBits];
  uint8_t& bits = segment.live_bits[(place & kSlotMask) / 8];
  bits = (bits & ~(1 << place % 8)) | is_live << place % 8;
  segment.num_live += is_live ? 1 : -1;
}

}  // namespace

JEMBED_EXPORT PlaceIndex* jembed_places_new() { return New<PlaceIndex>(); }
JEMBED_EXPORT void jembed_places_free(PlaceIndex* index) { delete index; }

JEMBED_EXPORT bool jembed_places_reserve(PlaceIndex* index, int64_t size) {
  return Allocating([&] { index->Reserve(size); });
}

// Makes these the keys' live places, instead of those that they had. kAbsent deletes a key.
JEMBED_EXPORT bool jembed_places_set(PlaceIndex* index, Segment* segments, const int64_t* keys,
                                     const int64_t* places, int64_t n) {
  return Allocating([&] {
    for (int64_t i = 0; i < n; ++i) {
      if (i + kKeysAhead < n) index->Prefetch(keys[i + kKeysAhead]);
      SetLive(segments, index->Exchange(keys[i], places[i]), false);
      SetLive(segments, places[i], true);
    }
  });
}

// Reads the records whose length is still 0.
JEMBED_EXPORT void jembed_files_get(const char* folder, const Segment* segments, PlaceIndex* index,
                                    int64_t* keys, int64_t n, uint8_t* data, int64_t width,
                                    int32_t* lengths, Failure* failure) {
  const bool had_memory = Allocating([&] {
    std::vector<Request> requests;
    requests.reserve(n);
    for (int64_t i = 0; i < n; ++i) {
      if (i + kKeysAhead < n) index->Prefetch(keys[i + kKeysAhead]);
      if (lengths[i]) continue;
      if (const int64_t place = index->Find(keys[i]); place != kAbsent) requests.push_back({place, i});
    }
    SortByPlace(requests);
    Reading{folder, segments, keys, true, data, width, lengths, failure}.RunAll(requests, 1024);
  });
  if (!had_memory) Fail(failure, ENOMEM, 0);
}

// Reads these slots of one segment, which are in order, with their keys.
JEMBED_EXPORT void jembed_files_read(const char* folder, const Segment* segment,
                                     const int64_t* slots, int64_t* keys, int64_t n, uint8_t* data,
                                     int64_t width, int32_t* lengths, Failure* failure) {
  const bool had_memory = Allocating([&] {
    std::vector<Request> requests(n);
    for (int64_t i = 0; i < n; ++i) requests[i] = {slots[i], i};
    const int64_t least = (2 << 20) / (kFrameBytes + segment->length) + 1;
    Reading{folder, segment, keys, false, data, width, lengths, failure}.RunAll(requests, least);
  });
  if (!had_memory) Fail(failure, ENOMEM, 0);
}

// Writes the `chosen` records after the segment's last slot, through a buffer that stays in the
// processor's cache.
JEMBED_EXPORT void jembed_files_append(int64_t file, const Segment* segment, const int64_t* chosen,
                                       int64_t n, const int64_t* keys, const uint8_t* data,
                                       int64_t width, Failure* failure) {
  const int64_t stride = kFrameBytes + segment->length, step = 2 * kBufferBytes / stride + 1;
  std::vector<uint8_t> buffer;
  if (!Allocating([&] { buffer.resize(std::min(step, n) * stride); })) return Fail(failure, ENOMEM, 0);
  for (int64_t start = 0; start < n; start += step) {
    const int64_t count = std::min(step, n - start), first_slot = segment->size + start;
    for (int64_t i = 0; i < count; ++i) {
      uint8_t* entry = buffer.data() + i * stride;
      std::memcpy(entry + kChecksumBytes, keys + chosen[start + i], 8);
      std::memcpy(entry + kFrameBytes, data + chosen[start + i] * width, segment->length);
    }
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t checksum = ChecksumOf(buffer.data() + i * stride, *segment, first_slot + i);
      std::memcpy(buffer.data() + i * stride, &checksum, kChecksumBytes);
    }
    for (int64_t done = 0; done < count * stride;) {
      const ssize_t written =
          pwrite(file, buffer.data() + done, count * stride - done, first_slot * stride + done);
      if (written < 0 && errno != EINTR) return Fail(failure, errno, segment->number);
      done += std::max<int64_t>(written, 0);
    }
  }
}

}  // namespace jembed
