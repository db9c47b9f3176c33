#pragma once

namespace gpumem {

class Runtime;

// Has `work` run as the process exits, in the order of atexit, unless the process is a forked
// child. If a signal handler interrupts gpumem and calls exit(), its thread may hold a lock that
// `work` needs. That then runs on another thread, and is given up after two seconds.
void AtExit(void (*work)(Runtime&));

}  // namespace gpumem
