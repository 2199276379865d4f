// Streams, events, and the running of work. Work runs as soon as nothing is ahead of it, so a test
// holds a stream up as it would on a GPU: with a wait for a value in pinned memory.

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "machine.h"

namespace standin {
namespace {

// The end of the work that some streams had been given at one moment.
class Point {
 public:
  Point() = default;

  explicit Point(const std::vector<Ref<Stream>>& streams) {
    for (const auto& stream : streams) {
      if (!stream->queue.empty()) {
        ends_.emplace_back(stream, stream->done + stream->queue.size());
      }
    }
  }

  // Another process's, which sets the flag.
  explicit Point(Ref<std::atomic<bool>> flag) : flag_(flag) {}

  bool operator()() const {
    return flag_ ? flag_->load() : std::ranges::all_of(ends_, [](const auto& end) { return end.first->done >= end.second; });
  }

 private:
  std::vector<std::pair<Ref<Stream>, uint64_t>> ends_;
  Ref<std::atomic<bool>> flag_;
};

struct Event {
  Context* context;
  Point point = {};
  Ref<Capture> capture = nullptr;
};

auto& streams = lasting<Table<CUstream, Stream>>();
auto& events = lasting<Table<CUevent, Event>>();
auto& per_thread = lasting<std::map<std::pair<std::thread::id, Context*>, Ref<Stream>>>();
// Those with work that must wait, destroyed or not.
auto& busy = lasting<std::vector<Ref<Stream>>>();

// Returns whether all work is done.
bool advance() {
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (const auto& stream : busy) {
      for (; !stream->queue.empty() && stream->queue.front()(); ++stream->done) {
        stream->queue.pop_front();
        has_moved = true;
      }
    }
  }
  std::erase_if(busy, [](const auto& stream) { return stream->queue.empty(); });
  return busy.empty();
}

// The legacy stream and the other blocking streams of a context wait for each other.
Point implicit_dependencies(const Stream& stream) {
  const Stream* legacy = stream.context->legacy.get();
  auto others = busy;
  std::erase_if(others, [&](const auto& other) {
    const bool both_block = stream.is_blocking && other->is_blocking;
    const bool one_is_legacy = &stream == legacy || other.get() == legacy;
    return !both_block || !one_is_legacy || other->context != stream.context;
  });
  return Point(others);
}

void enqueue(const Ref<Stream>& stream, Work work) {
  static bool is_polling = false;
  if (const auto capture = implicit_capture(*stream)) {
    break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  const Point ahead = implicit_dependencies(*stream);
  if (stream->queue.empty()) {
    busy.push_back(stream);
  }
  stream->queue.push_back([=] { return ahead() && work(); });
  if (!advance() && !std::exchange(is_polling, true)) {
    const auto poll = [] {
      wait_until(advance);
      is_polling = false;
    };
    std::thread(call, poll).detach();
  }
}

Point point_of(CUstream handle) {
  const auto stream = find_stream(handle);
  if (stream->capture) {
    break_capture(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  forbid_unless_relaxed();
  enqueue(stream, Point());
  return Point({stream});
}

Point point_of(CUevent handle) {
  const auto event = events[handle];
  if (event->capture) {
    break_capture(*event->capture, CUDA_ERROR_CAPTURED_EVENT);
  }
  forbid_unless_relaxed();
  return event->point;
}

Ref<std::atomic<bool>> flag_in(const SharedBytes& bytes) {
  return {static_cast<std::atomic<bool>*>(bytes.map()), [](void* flag) { munmap(flag, 1); }};
}

template <typename Word>
Work operation(CUdeviceptr address, Word value, bool writes, unsigned flags) {
  require(writes || flags == CU_STREAM_WAIT_VALUE_GEQ || flags == CU_STREAM_WAIT_VALUE_AND);
  return [=] {
    const std::atomic_ref word(*reinterpret_cast<Word*>(address));
    if (writes) {
      return word.store(value), true;
    }
    return flags == CU_STREAM_WAIT_VALUE_AND ? (word & value) != 0
                                             : std::make_signed_t<Word>(word - value) >= 0;
  };
}

Work operation(const CUstreamBatchMemOpParams& each) {
  const auto& write = each.writeValue;
  const auto& wait = each.waitValue;
  switch (each.operation) {
    case CU_STREAM_MEM_OP_WRITE_VALUE_32:
      return operation(write.address, write.value, true, 0);
    case CU_STREAM_MEM_OP_WRITE_VALUE_64:
      return operation(write.address, write.value64, true, 0);
    case CU_STREAM_MEM_OP_WAIT_VALUE_64:
      return operation(wait.address, wait.value64, false, wait.flags);
    default:
      throw CUDA_ERROR_NOT_SUPPORTED;
  }
}

Point point_of(int device) {
  auto on_device = busy;
  std::erase_if(on_device, [&](const auto& stream) { return stream->context->device != device; });
  return Point(on_device);
}

} // namespace

Ref<Stream> find_stream(CUstream handle) {
  if (handle == CU_STREAM_PER_THREAD) {
    auto& own = per_thread[{std::this_thread::get_id(), &current_context()}];
    return own = own ? own : std::make_shared<Stream>(Stream{&current_context(), true});
  }
  return handle && handle != CU_STREAM_LEGACY ? streams[handle] : current_context().legacy;
}

void submit(CUstream handle, Work work, const CUDA_MEMCPY3D* copy) {
  const auto stream = find_stream(handle);
  stream->capture ? add_node(*stream->capture, work, copy) : enqueue(stream, work);
}

void wait_for_device(int device) {
  wait_until(point_of(device));
}

} // namespace standin

using namespace standin;

extern "C" {

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return call([&] {
    const bool is_blocking = !(flags & CU_STREAM_NON_BLOCKING);
    *stream = streams.add(std::make_shared<Stream>(Stream{&current_context(), is_blocking}));
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call([&] { streams.take(stream); });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return call([&] {
    const auto found = find_stream(stream);
    require(!found->capture || !found->capture->is_broken, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *context = found->context->handle;
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return call([&] { require(point_of(stream)(), CUDA_ERROR_NOT_READY); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call([&] { wait_until(point_of(stream)); });
}

CUresult cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned flags) {
  return call([&] { submit(stream, operation(word, value, false, flags)); });
}

CUresult cuStreamBatchMemOp_v2(
    CUstream stream, unsigned count, CUstreamBatchMemOpParams* operations, unsigned) {
  return call([&] {
    require(count < 256);
    std::for_each_n(operations, count, [&](auto& each) { submit(stream, operation(each)); });
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return call([&] { *event = events.add(std::make_shared<Event>(Event{&current_context()})); });
}

CUresult cuEventDestroy(CUevent event) {
  return call([&] { events.take(event); });
}

CUresult cuEventRecord(CUevent handle, CUstream on) {
  return call([&] {
    const auto event = events[handle];
    const auto stream = find_stream(on);
    require(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE);
    if (!(event->capture = stream->capture)) {
      enqueue(stream, Point());
      event->point = Point({stream});
    }
  });
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent handle) {
  return call([&] {
    const auto event = events[handle];
    require(event->context->handle == context, CUDA_ERROR_INVALID_HANDLE);
    forbid_in_any_capture(event->context->device);
    *event = {event->context, point_of(event->context->device)};
  });
}

// It stands for the last record so far.
CUresult cuIpcGetEventHandle(CUipcEventHandle* out, CUevent handle) {
  return call([&] {
    static const auto of_done_events = SharedBytes::make(1);
    const auto event = events[handle];
    const auto bytes = event->point() ? of_done_events : SharedBytes::make(1);
    const auto set = [point = event->point, flag = flag_in(bytes)] { return point() && (*flag = true); };
    enqueue(std::make_shared<Stream>(Stream{event->context, false}), set);
    *out = {};
    std::memcpy(out, &bytes, sizeof bytes);
  });
}

CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle handle) {
  return call([&] {
    SharedBytes bytes;
    std::memcpy(&bytes, &handle, sizeof bytes);
    *event = events.add(std::make_shared<Event>(Event{&current_context(), Point(flag_in(bytes))}));
  });
}

CUresult cuEventQuery(CUevent event) {
  return call([&] { require(point_of(event)(), CUDA_ERROR_NOT_READY); });
}

CUresult cuEventSynchronize(CUevent event) {
  return call([&] { wait_until(point_of(event)); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent awaited, unsigned) {
  return call([&] {
    const auto event = events[awaited];
    const auto stream = find_stream(handle);
    if (event->capture) {
      require(!event->capture->is_over);
      if (stream->capture && stream->capture != event->capture) {
        break_capture(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
      }
      join_capture(stream, event->capture);
    } else if (!stream->capture) {
      enqueue(stream, event->point);
    } else if (!event->point()) {
      break_capture(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    }
  });
}
}
