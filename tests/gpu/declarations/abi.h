// Whether two function types pass their arguments alike.
#pragma once

#include <type_traits>

template <class Ours, class Theirs>
constexpr bool SameAbi() {
  using A = std::remove_cv_t<Ours>;
  using B = std::remove_cv_t<Theirs>;
  if constexpr (std::is_same_v<A, B>) {
    return true;
  } else if constexpr (std::is_enum_v<B>) {
    return std::is_same_v<A, int> && sizeof(B) == sizeof(int);
  } else if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B>) {
    return SameAbi<std::remove_pointer_t<A>, std::remove_pointer_t<B>>();
  } else if constexpr (std::is_void_v<A>) {
    return std::is_class_v<B>;  // An opaque handle.
  } else if constexpr (std::is_class_v<A> && std::is_class_v<B>) {
    return sizeof(A) == sizeof(B) && alignof(A) == alignof(B);
  } else {
    return false;
  }
}

template <class Ours>
struct Function;
template <class Result, class... Ours>
struct Function<Result(Ours...)> {
  template <class TheirResult, class... Theirs>
  static constexpr bool Matches(TheirResult (*)(Theirs...)) {
    return SameAbi<Result, TheirResult>() && (SameAbi<Ours, Theirs>() && ...);
  }
};

#define CHECK_FUNCTION(name, ...) static_assert(Function<int(__VA_ARGS__)>::Matches(&name), #name);

static_assert(!SameAbi<unsigned, unsigned long>() && !SameAbi<int*, long*>() &&
              !SameAbi<void*, int>());
