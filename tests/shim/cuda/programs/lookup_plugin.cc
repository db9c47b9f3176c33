// A plug-in whose dlsym calls depend on who the caller is.

#include <dlfcn.h>

extern "C" {

// Loaded with RTLD_LOCAL, it is visible to RTLD_DEFAULT only from within.
__attribute__((visibility("default"))) bool FindsItself() {
  return dlsym(RTLD_DEFAULT, "FindsItself") != nullptr;
}

// Preloaded after gpumem, the next definition of this name is not its own.
__attribute__((visibility("default"))) bool LooksPastItself() {
  return dlsym(RTLD_NEXT, "LooksPastItself") == nullptr;
}

// Loaded with RTLD_DEEPBIND or dlmopen, this is glibc's own dlsym.
__attribute__((visibility("default"))) void* FindInDriver(const char* driver, const char* symbol) {
  return dlsym(dlopen(driver, RTLD_NOW), symbol);
}

}  // extern "C"
