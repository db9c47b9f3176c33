#pragma once

namespace gpumem {

using DlsymFunction = void* (*)(void* handle, const char* name);

// glibc's dlsym, which this library's hook hides. Does not allocate, unless another
// preloaded library defines glibc's version of the symbol.
DlsymFunction RealDlsym();

// The dlsym that comes after this library's hook: that of a library preloaded later, if one defines
// it, and otherwise glibc's.
DlsymFunction NextDlsym();

// Whether both addresses lie in one loaded file.
bool InSameLibrary(const void* a, const void* b);

// Points `target` at a function or variable of `library`. Returns false if there is none.
template <typename Target>
bool BindSymbol(void* library, const char* name, Target*& target) {
  target = reinterpret_cast<Target*>(RealDlsym()(library, name));
  return target != nullptr;
}

}  // namespace gpumem
