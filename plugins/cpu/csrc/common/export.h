// EXPORT(f) lets Python call f with ctypes. The arguments come packed by Python's `struct`, in a format that is derived
// from f's parameters, so the two sides cannot disagree on it.
#pragma once

#include <new>
#include <string>
#include <tuple>

#include "common/threads.h"

enum Status { OK, BAD_INDEX, NO_MEMORY, BAD_ARGUMENT };  // as in library.py

template <class T>
constexpr const char* format_of() {
  static_assert(sizeof(T) % 8 == 0, "a parameter is an int64_t, an enum of those, a double, or a struct of them");
  if constexpr (std::is_class_v<T>) return T::FORMAT;
  return std::is_floating_point_v<T> ? "d" : "q";
}

template <class T>
T unpack(const char*& packed) {
  T value;
  std::memcpy(&value, packed, sizeof value);
  packed += sizeof value;
  return value;
}

template <class... Parameters>
std::string format_of(void (*)(Parameters...)) {
  return (std::string("q") + ... + format_of<Parameters>());
}

template <class... Parameters>
Status call_packed(void (*function)(Parameters...), const char* packed) noexcept {
  thread_count = unpack<int64_t>(packed);
  try {
    std::apply(function, std::tuple<Parameters...>{unpack<Parameters>(packed)...});
    return OK;
  } catch (const BadIndex&) {
    return BAD_INDEX;
  } catch (const std::bad_alloc&) {
    return NO_MEMORY;
  } catch (const std::invalid_argument&) {
    return BAD_ARGUMENT;
  }
}

#define EXPORT(function)                                                                   \
  extern "C" [[gnu::visibility("default")]] Status opdock_##function(const char* packed) { \
    return call_packed(function, packed);                                                  \
  }                                                                                        \
  extern "C" [[gnu::visibility("default")]] const char* opdock_##function##_format() {     \
    static const std::string format = format_of(function);                                 \
    return format.c_str();                                                                 \
  }
