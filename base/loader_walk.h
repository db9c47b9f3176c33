#pragma once

namespace gpumem {

// Keeps other threads from forking while this one lists the loaded binaries or unwinds its stack.
// Both take a lock of the dynamic loader's that glibc leaves locked in a child, whose next dlopen
// would then hang. Not reentrant.
class LoaderWalk {
 public:
  LoaderWalk();
  LoaderWalk(const LoaderWalk&) = delete;
  LoaderWalk& operator=(const LoaderWalk&) = delete;
  ~LoaderWalk();
};

}  // namespace gpumem
