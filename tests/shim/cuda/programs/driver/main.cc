// What programs expect of CUDA's driver, whoever serves their memory. Each other file of this
// folder adds a group of scenarios.

#include "tests/shim/cuda/programs/scenarios.h"

int main(int argc, char** argv) { return scenarios::Main(argc, argv, scenarios::Group({})); }
