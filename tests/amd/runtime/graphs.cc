// HIP's functions for graphs, which XLA calls command buffers. Nodes run in the order in which they
// were added, so their dependencies are not read.
#include <algorithm>

#include "runtime/api.h"

namespace amd {

// A copy of a graph, whose nodes are still known by the graph's handles.
struct Executable {
  Graph nodes;
  std::map<const Work*, size_t> positions;
};

namespace {

Work ChildWork(const Graph& graph) {
  const auto run = [graph] {
    for (const Work& node : graph) node.run();
  };
  return {run, graph.size()};
}

template <class MakeWork>
int AddNode(const char* name, Work** node, Graph* graph, MakeWork make) {
  return Api(name, [&](Lock&) { *node = &graph->emplace_back(make()); });
}

template <class MakeWork>
int UpdateNode(const char* name, Executable* executable, const Work* node, MakeWork make) {
  return Api(name, [&](Lock&) {
    Require(executable->positions.contains(node), kInvalidValue, "the node is of another graph");
    Work& old = executable->nodes[executable->positions[node]];
    Work work = make();
    Require(work.children == old.children, kInvalidValue, "a child graph must keep its shape");
    old = std::move(work);
    state.Note("update");
  });
}

}  // namespace

AMD_EXPORT int hipGraphCreate(Graph** graph) {
  return Api(__func__, [&](Lock&) { *graph = new Graph; });
}

AMD_EXPORT int hipGraphDestroy(Graph* graph) {
  return Api(__func__, [&](Lock&) { delete graph; });
}

AMD_EXPORT int hipGraphGetNodes(Graph* graph, Work** nodes, size_t* count) {
  return Api(__func__, [&](Lock&) {
    *count = nodes ? std::min(*count, graph->size()) : graph->size();
    for (size_t i = 0; nodes && i < *count; ++i) nodes[i] = &(*graph)[i];
  });
}

AMD_EXPORT int hipGraphGetRootNodes(Graph* graph, Work** nodes, size_t* count) {
  return Api(__func__, [&](Lock&) {
    *count = !graph->empty() && (!nodes || *count);
    if (nodes && *count) nodes[0] = &graph->front();
  });
}

AMD_EXPORT int hipGraphAddEmptyNode(Work** node, Graph* graph) {
  return AddNode(__func__, node, graph, [] { return Work{[] {}}; });
}

AMD_EXPORT int hipGraphAddKernelNode(Work** node, Graph* graph, void*, size_t,
                                     const KernelParams* params) {
  return AddNode(__func__, node, graph, [&] { return KernelWork(*params); });
}

AMD_EXPORT int hipGraphAddMemsetNode(Work** node, Graph* graph, void*, size_t,
                                     const FillParams* params) {
  return AddNode(__func__, node, graph, [&] { return FillWork(*params); });
}

AMD_EXPORT int hipGraphAddMemcpyNode1D(Work** node, Graph* graph, void*, size_t, void* to,
                                       void* from, size_t bytes) {
  return AddNode(__func__, node, graph, [&] { return CopyWork(to, from, bytes); });
}

AMD_EXPORT int hipGraphAddChildGraphNode(Work** node, Graph* graph, void*, size_t, Graph* child) {
  return AddNode(__func__, node, graph, [&] { return ChildWork(*child); });
}

AMD_EXPORT int hipGraphInstantiate(Executable** executable, Graph* graph) {
  return Api(__func__, [&](Lock&) {
    *executable = new Executable{*graph, {}};
    for (size_t i = 0; i < graph->size(); ++i) (*executable)->positions[&(*graph)[i]] = i;
  });
}

AMD_EXPORT int hipGraphExecDestroy(Executable* executable) {
  return Api(__func__, [&](Lock&) { delete executable; });
}

AMD_EXPORT int hipGraphExecKernelNodeSetParams(Executable* executable, Work* node,
                                               const KernelParams* params) {
  return UpdateNode(__func__, executable, node, [&] { return KernelWork(*params); });
}

AMD_EXPORT int hipGraphExecMemsetNodeSetParams(Executable* executable, Work* node,
                                               const FillParams* params) {
  return UpdateNode(__func__, executable, node, [&] { return FillWork(*params); });
}

AMD_EXPORT int hipGraphExecMemcpyNodeSetParams1D(Executable* executable, Work* node, void* to,
                                                 void* from, size_t bytes) {
  return UpdateNode(__func__, executable, node, [&] { return CopyWork(to, from, bytes); });
}

AMD_EXPORT int hipGraphExecChildGraphNodeSetParams(Executable* executable, Work* node,
                                                   Graph* child) {
  return UpdateNode(__func__, executable, node, [&] { return ChildWork(*child); });
}

AMD_EXPORT int hipGraphLaunch(Executable* executable, Stream* stream) {
  return Api(__func__, [&](Lock& lock) {
    state.Note("replay");
    Queue(stream, ChildWork(executable->nodes), lock);
  });
}

}  // namespace amd
