# The kernels for AVX-512 and AMX, built again over a model of their instructions: see
# include/immintrin.h. Every test links a list of instruction sets that ends with the models.
set(modelled_sources isa_amx.c isa_amx_int8.c isa_avx512.c isa_avx512_bf16.c
                     isa_avx512_bf16_operands.c isa_avx512_vnni.c isa_avx_vnni.c)

# What those files export. Each becomes modelled_NAME.
set(modelled_names amx_bf16 isa_amx isa_avx512 floats_512 integer_amx integer_avx512_vnni integer_avx_vnni
                   avx512_bf16 isa_avx512_bf16 bf16_pack_left bf16_pack_right bf16_softmax
                   bf16_softmax_gradient bf16_zero_nonfinite)

list(TRANSFORM modelled_sources PREPEND ${PROJECT_SOURCE_DIR}/src/kernels/)
list(TRANSFORM modelled_names REPLACE "^(.+)$" "\\1=modelled_\\1")
add_library(modelled_kernels OBJECT ${modelled_sources} model/tiles.c)
target_include_directories(modelled_kernels PRIVATE model/include ${PROJECT_SOURCE_DIR}/include
                                                    ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(modelled_kernels PRIVATE ${modelled_names} PREFERS_SMALL_CODE=)
# With this tuning GCC copies vectors in the halves that it computes with, which is much faster.
target_compile_options(modelled_kernels PRIVATE ${avx2_flags} -mtune=skylake-avx512 -Wno-psabi -g0)
# Unrolled over modelled vectors, the f32 kernels would be slow to optimise fully or to instrument.
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/kernels/isa_avx512.c
                            PROPERTIES COMPILE_OPTIONS "-O1;-fno-sanitize=all")

add_library(modelled_isas STATIC model/all_isas.c $<TARGET_OBJECTS:modelled_kernels>)
target_include_directories(modelled_isas PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(modelled_isas PUBLIC pliant)
target_link_options(modelled_isas INTERFACE LINKER:-u,all_isas) # before the library's own is met
target_link_libraries(test_support PUBLIC modelled_isas)

# The command, for running whole models under PLIANT_ISA=amx-model.
add_executable(pliant_modelled)
target_link_libraries(pliant_modelled PRIVATE modelled_isas cli_objects)
