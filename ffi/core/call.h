#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "core/dtype.h"

namespace jax_devops {

// A view of sizes that prints as [2, 3].
struct Shape : std::span<const int64_t> {
  using span::span;
  Shape(std::span<const int64_t> dims) : span(dims) {}
  // Refuses a product that overflows.
  int64_t count() const;
  friend bool operator==(Shape a, Shape b);
  friend std::ostream& operator<<(std::ostream& out, Shape shape);
};

// A dense row-major array of XLA's. Negative axes count from the end.
struct Buffer {
  Dtype dtype;
  Shape shape;
  void* data;
  const char* name = "";

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t dim(int axis) const { return shape[Index(axis)]; }
  Shape before(int axis) const { return shape.first(Index(axis)); }
  Shape after(int axis) const { return shape.subspan(Index(axis) + 1); }
  Shape last(int axes) const { return shape.last(axes); }
  int64_t bytes() const { return shape.count() * SizeOf(dtype); }
  int Index(int axis) const { return axis < 0 ? axis + rank() : axis; }
};

struct Attribute {
  std::string_view name;
  std::variant<bool, int64_t, double, std::span<const int64_t>, std::string_view> value;
  bool taken = false;
};

// One custom call, as XLA made it and still unchecked. An op's Parse takes the buffers in order.
class Call {
 public:
  std::vector<Buffer> operands;
  std::vector<Buffer> results;
  std::vector<Attribute> attributes;

  Buffer Operand(const char* name, int min_rank = 0);
  Buffer Result(const char* name, int min_rank = 0);

  bool Flag(std::string_view name);
  int64_t Int(std::string_view name);
  double Float(std::string_view name);
  Shape Ints(std::string_view name, size_t count);

  // Optional attributes, by which a released target grows: `absent` must keep the meaning that a
  // call had before the attribute existed. A new operand is announced by an optional Flag.
  bool Flag(std::string_view name, bool absent) { return Has(name) ? Flag(name) : absent; }
  int64_t Int(std::string_view name, int64_t absent) { return Has(name) ? Int(name) : absent; }
  double Float(std::string_view name, double absent) { return Has(name) ? Float(name) : absent; }
  std::string_view Text(std::string_view name, std::string_view absent);
  Shape Ints(std::string_view name, size_t count, Shape absent) {
    return Has(name) ? Ints(name, count) : absent;
  }
  bool Has(std::string_view name) const;

  // An int64 that holds an enum whose values run from 0 to `last`. Any other is refused.
  template <class E>
  E Enum(std::string_view name, E last) {
    return static_cast<E>(Code(name, static_cast<int64_t>(last)));
  }
  template <class E>
  E Enum(std::string_view name, E last, E absent) {
    return Has(name) ? Enum(name, last) : absent;
  }

  // An attribute that names an axis of `buffer`, counted from the end so that vmap keeps it valid.
  int Axis(std::string_view name, const Buffer& buffer);

  // Lets the one result be the same memory as the one operand.
  void AllowInPlace() { in_place_ = true; }

  // An array that lives as long as the call.
  template <class T>
  T* Allocate(size_t count) {
    std::shared_ptr<T[]> array(new T[count]);
    owned_.emplace_back(array, array.get());
    return array.get();
  }

  // Refuses whatever Parse did not take, and results that overlap an operand.
  void Finish() const;
  // Whether no result has an element, which leaves a back end nothing to do.
  bool IsEmpty() const;

 private:
  template <class T>
  T Get(std::string_view name, const char* kind);
  int64_t Code(std::string_view name, int64_t last);

  size_t operands_taken_ = 0;
  size_t results_taken_ = 0;
  bool in_place_ = false;
  std::vector<std::shared_ptr<void>> owned_;
};

}  // namespace jax_devops
