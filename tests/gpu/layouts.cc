// Prints each fragment layout as a line of JSON, for test_layouts.py.
#include <cstdio>
#include <string>

#include "gpu/kernels/tile/layout.h"

using namespace jax_devops::gpu::tile;

namespace {

template <class Item>
std::string List(int count, Item item) {
  std::string text;
  for (int i = 0; i < count; ++i) text += (i ? "," : "") + item(i);
  return "[" + text + "]";
}

std::string Pair(int a, int b) { return "[" + std::to_string(a) + "," + std::to_string(b) + "]"; }

// The place in a tile that each lane gives to ldmatrix, for both ways that the tile may lie.
std::string Sources(Side side) {
  return List(2, [&](int major) {
    return List(32, [&](int lane) {
      return Pair(MmaLayout::SourceRow(side, Major(major), lane),
                  MmaLayout::SourceColumn(side, Major(major), lane));
    });
  });
}

template <class L>
void Print(const char* name, int lanes, const std::string& more = "") {
  const auto sums = [](int lane) {
    return List(L::kRows * L::kColumns, [&](int i) {
      return Pair(L::Row(lane, i / L::kColumns), L::Column(lane, i % L::kColumns));
    });
  };
  std::printf(R"({"name":"%s","row_lanes":%d,"sums":%s%s})", name, L::kRowLanes,
              List(lanes, sums).c_str(), more.c_str());
  std::puts("");
}

}  // namespace

int main() {
  Print<MfmaLayout>("mfma", 64);
  Print<Wmma11Layout>("wmma11", 32);
  Print<Wmma12Layout>("wmma12", 32);
  Print<FmaLayout<32>>("fma32", 32);
  Print<FmaLayout<64>>("fma64", 64);
  Print<MmaLayout>("mma", 32, ",\"a\":" + Sources(Side::kA) + ",\"b\":" + Sources(Side::kB));
}
