# What TREADLE_PRECOMPILE_HEADERS does to shorten the sanitizers' builds, which run their code only
# once: common headers are parsed once, and code in which tests spend no time is not optimised.

# treadle_precompile(target arguments...), with the arguments of target_precompile_headers.
function(treadle_precompile target)
  target_precompile_headers(${target} ${ARGN})
  # A time stamp in the header would defeat ccache, and its validation refuses another -O level.
  target_compile_options(
    ${target} PRIVATE "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>"
                      "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-validate-pch>")
endfunction()

# treadle_optimise_only(target pattern): the sources whose paths match keep the build's -O level.
function(treadle_optimise_only target pattern)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX ${pattern})
  set_property(SOURCE ${sources} TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS -O0)
endfunction()

foreach(target treadle_kernels treadle_engine treadle_selftest treadle_cli)
  if(TARGET ${target})
    treadle_precompile(${target} PRIVATE ${treadle_SOURCE_DIR}/cmake/precompiled.h)
  endif()
endforeach()

treadle_optimise_only(treadle_kernels "/src/(core|backends/cpu)/")
if(TREADLE_BUILD_FUZZERS)
  treadle_optimise_only(treadle_engine "/(support|template|text|tokenizer)/")
else()
  target_compile_options(treadle_engine PRIVATE -O0)
endif()

# The test programs share one header, which must be compiled as they are.
file(CONFIGURE OUTPUT precompiled_tests.cpp CONTENT "int main() {}")
add_executable(precompiled_tests ${CMAKE_CURRENT_BINARY_DIR}/precompiled_tests.cpp)
treadle_configure_target(precompiled_tests)
target_compile_options(precompiled_tests PRIVATE -O0)
target_link_libraries(precompiled_tests PRIVATE fmt::fmt GTest::gmock)
treadle_precompile(precompiled_tests PRIVATE ${treadle_SOURCE_DIR}/tests/precompiled.h)
