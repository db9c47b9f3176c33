# Finds NVIDIA's headers. Nothing here links against CUDA: the library finds the driver at run time.

if(SKBUILD AND NOT GPUMEM_CUDA_INCLUDE_DIR)
  # pip has installed the pinned ones, which serve better than whatever toolkit the machine has.
  execute_process(COMMAND "${Python_EXECUTABLE}" -c [[
from importlib.metadata import distribution
print(distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include"), end="")]]
    OUTPUT_VARIABLE GPUMEM_CUDA_INCLUDE_DIR ERROR_QUIET)
  if(NOT EXISTS "${GPUMEM_CUDA_INCLUDE_DIR}/cuda.h")
    message(FATAL_ERROR "NVIDIA's headers are not installed. Leave out --no-build-isolation, or "
                        "install what pyproject.toml requires for the build.")
  endif()
endif()

find_path(GPUMEM_CUDA_INCLUDE_DIR cuda.h
  HINTS "${CUDAToolkit_ROOT}" ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
  PATH_SUFFIXES include
  DOC "Folder with cuda.h, from CUDA 12.5 or later")
if(NOT GPUMEM_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "cuda.h was not found. Set CUDA_HOME to a CUDA toolkit, or install with "
                      "pip, which fetches the headers.")
endif()

file(STRINGS "${GPUMEM_CUDA_INCLUDE_DIR}/cuda.h" version_line REGEX "^#define CUDA_VERSION ")
string(REGEX MATCH "[0-9]+" GPUMEM_CUDA_VERSION "${version_line}")
if(GPUMEM_CUDA_VERSION LESS 12050)
  message(FATAL_ERROR "${GPUMEM_CUDA_INCLUDE_DIR}/cuda.h is older than CUDA 12.5.")
endif()

add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE "${GPUMEM_CUDA_INCLUDE_DIR}")
