// Captures, graphs and user objects. A graph's nodes run in the order in which they were captured.

#include <algorithm>
#include <atomic>
#include <optional>

#include "machine.h"

namespace standin {
namespace {

struct UserObject {
  // Its deleter calls the user's destructor.
  std::weak_ptr<void> life;
  std::vector<Ref<void>> users_references;
};

struct Node {
  Work work;
  std::optional<CUDA_MEMCPY3D> copy;
  CUgraph body = nullptr;
};

struct Graph {
  std::vector<CUgraphNode> nodes;
  std::vector<Ref<void>> user_objects;
};

struct Executable {
  std::vector<Work> work;
  std::vector<Ref<void>> user_objects;
};

auto& user_objects = lasting<Table<CUuserObject, UserObject>>();
auto& nodes = lasting<Table<CUgraphNode, Node>>();
auto& graphs = lasting<Table<CUgraph, Graph>>();
auto& executables = lasting<Table<CUgraphExec, Executable>>();
auto& captures = lasting<std::vector<Ref<Capture>>>();
std::atomic<int> ids_asked_by_other_threads = 0;
thread_local CUstreamCaptureMode threads_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUgraphNode add(CUgraph graph, Node node) {
  return graphs[graph]->nodes.emplace_back(nodes.add(std::make_shared<Node>(node)));
}

void destroy(CUgraph handle) {
  const auto graph = graphs.take(handle);
  for (CUgraphNode node : graph->nodes) {
    if (CUgraph body = nodes.take(node)->body) {
      destroy(body);
    }
  }
}

void retain_user_objects(CUgraph handle, Executable& executable) {
  const auto graph = graphs[handle];
  std::ranges::copy(graph->user_objects, std::back_inserter(executable.user_objects));
  for (CUgraphNode node : graph->nodes) {
    if (CUgraph body = nodes[node]->body) {
      retain_user_objects(body, executable);
    }
  }
}

} // namespace

void begin_capture(CUstream handle, CUstreamCaptureMode mode, CUgraph graph) {
  static cuuint64_t last_id = 0;
  const auto stream = find_stream(handle);
  require(stream != stream->context->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
  graph = graph ? graph : graphs.add(std::make_shared<Graph>(), setting("REUSE_GRAPHS"));
  const Capture capture{++last_id, mode, std::this_thread::get_id(), graph};
  join_capture(stream, captures.emplace_back(std::make_shared<Capture>(capture)));
}

void join_capture(const Ref<Stream>& stream, const Ref<Capture>& capture) {
  if (stream == stream->context->legacy) {
    break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  stream->capture = capture;
  capture->streams.push_back(stream);
}

void add_node(Capture& capture, Work work, const CUDA_MEMCPY3D* copy) {
  require(!capture.is_broken, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  add(capture.graph, {work, copy ? std::optional(*copy) : std::nullopt});
}

CUgraph* add_conditional_node(CUgraph parent, CUgraphNode* node) {
  *node = add(parent, {[] { return true; }, std::nullopt, graphs.add(std::make_shared<Graph>())});
  return &nodes[*node]->body;
}

void break_capture(Capture& capture, CUresult error) {
  capture.is_broken = true;
  throw error;
}

void forbid_unless_relaxed() {
  for (const auto& capture : captures) {
    const bool is_own = capture->thread == std::this_thread::get_id();
    const bool forbids = is_own
        ? threads_mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
            capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
        : threads_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture->mode == threads_mode;
    if (forbids) {
      break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
  }
}

void forbid_in_any_capture(int device) {
  for (const auto& capture : captures) {
    if (capture->streams[0]->context->device == device) {
      break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
  }
}

Ref<Capture> implicit_capture(const Stream& stream) {
  const auto blocks = [&](const auto& other) {
    return other->is_blocking && other->context->legacy.get() == &stream;
  };
  const auto found = std::ranges::find_if(
      captures, [&](const auto& capture) { return std::ranges::any_of(capture->streams, blocks); });
  return found == captures.end() ? nullptr : *found;
}

} // namespace standin

using namespace standin;

extern "C" {

int standin_ids_asked_by_other_threads() {
  return ids_asked_by_other_threads;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, threads_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  return call([&] { begin_capture(stream, mode, nullptr); });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return call([&] {
    const auto origin = find_stream(handle);
    const auto capture = origin->capture;
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE);
    require(capture->streams[0] == origin, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    std::ranges::for_each(capture->streams, [](const auto& stream) { stream->capture = nullptr; });
    capture->is_over = true;
    std::erase(captures, capture);
    if (graph) {
      *graph = capture->is_broken ? nullptr : capture->graph;
    }
    const auto is_its_node = [&](const auto& node) { return node.second->body == capture->graph; };
    if (capture->is_broken && std::ranges::none_of(nodes.all, is_its_node)) {
      destroy(capture->graph);
    }
    require(!capture->is_broken, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}

// It names no dependencies, since the nodes have none.
CUresult cuStreamGetCaptureInfo_v2(
    CUstream handle,
    CUstreamCaptureStatus* status,
    cuuint64_t* id,
    CUgraph* graph,
    const CUgraphNode**,
    size_t* dependencies) {
  return call([&] {
    const auto stream = find_stream(handle);
    const auto capture = stream->capture;
    require(!implicit_capture(*stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = !capture       ? CU_STREAM_CAPTURE_STATUS_NONE
        : capture->is_broken ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                             : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (capture && id) {
      *id = capture->id;
      ids_asked_by_other_threads += capture->thread != std::this_thread::get_id();
    }
    if (capture && graph) {
      *graph = capture->graph;
    }
    if (dependencies) {
      *dependencies = 0;
    }
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo_v2(stream, status, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode* out, size_t* count) {
  return call([&] {
    const auto& all = graphs[handle]->nodes;
    *count = out ? std::min(*count, all.size()) : all.size();
    std::copy_n(all.begin(), out ? *count : 0, out);
  });
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  return call([&] {
    *type = nodes[node]->copy ? CU_GRAPH_NODE_TYPE_MEMCPY
        : nodes[node]->body   ? CU_GRAPH_NODE_TYPE_CONDITIONAL
                              : CU_GRAPH_NODE_TYPE_KERNEL;
  });
}

CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D* copy) {
  return call([&] {
    require(nodes[node]->copy.has_value());
    *copy = *nodes[node]->copy;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call([&] { destroy(graph); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph graph, unsigned long long) {
  return call([&] {
    const auto executable = std::make_shared<Executable>();
    for (CUgraphNode node : graphs[graph]->nodes) {
      executable->work.push_back(nodes[node]->work);
    }
    retain_user_objects(graph, *executable);
    *out = executables.add(executable);
  });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
  return call([&] {
    const auto executable = executables[handle];
    std::ranges::for_each(executable->work, [&](const Work& work) { submit(stream, work); });
    // Its user objects last until the launch is over.
    submit(stream, [executable] { return true; });
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return call([&] { executables.take(executable); });
}

CUresult cuUserObjectCreate(
    CUuserObject* object, void* pointer, CUhostFn destructor, unsigned references, unsigned) {
  return call([&] {
    const Ref<void> life(pointer, destructor);
    const UserObject made{life, std::vector(references, life)};
    *object = user_objects.add(std::make_shared<UserObject>(made));
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
  return call([&] {
    auto& references = user_objects[object]->users_references;
    require(count <= references.size());
    references.resize(references.size() - count);
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  const CUresult result = call([&] {
    auto& retained = graphs[graph]->user_objects;
    retained.resize(retained.size() + count, user_objects[object]->life.lock());
  });
  return flags & CU_GRAPH_USER_OBJECT_MOVE ? cuUserObjectRelease(object, count) : result;
}

CUresult cuGraphReleaseUserObject(CUgraph graph, CUuserObject object, unsigned count) {
  return call([&] {
    for (auto& retained = graphs[graph]->user_objects; count > 0; --count) {
      const auto found = std::ranges::find(retained, user_objects[object]->life.lock());
      require(found != retained.end());
      retained.erase(found);
    }
  });
}
}
