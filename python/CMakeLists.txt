find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# A wheel gets the two built files by installation. Otherwise they go beside the sources, so that
# PYTHONPATH=python runs the working tree.
if(SKBUILD)
  set(package ${CMAKE_CURRENT_BINARY_DIR})
else()
  set(package ${CMAKE_CURRENT_SOURCE_DIR}/pliant)
endif()

set(headers pliant_base.h pliant_store.h pliant_tensor_file.h pliant.h
            pliant_math.h pliant_conv.h pliant_sequence.h fronts/backward.h fronts/tracing.h
            pliant_cuda.h pliant_deploy.h pliant_explain.h pliant_recurrent.h pliant_kv.h
            pliant_ranks.h pliant_nn.h pliant_constants.h pliant_lm_tokenizer.h pliant_lm_data.h
            pliant_lm_model.h pliant_lm_generate.h pliant_lm_encode.h pliant_lm_train.h pliant_lm_custom.h
            pliant_lm_serve.h)
list(TRANSFORM headers PREPEND ${PROJECT_SOURCE_DIR}/include/)
add_custom_command(OUTPUT ${package}/_ffi.py DEPENDS generate_ffi.py ${headers}
                   COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/generate_ffi.py
                           ${package}/_ffi.py ${headers})

file(GLOB native_sources CONFIGURE_DEPENDS native/*.c)
add_library(pliant_python MODULE ${native_sources} ${package}/_ffi.py
            $<TARGET_OBJECTS:pliant> $<TARGET_OBJECTS:pliant_lm>)
target_compile_definitions(pliant_python PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(pliant_python PRIVATE pliant_lm PkgConfig::CORE_DEPS Python::Module)
target_link_options(pliant_python PRIVATE LINKER:-Bsymbolic-functions)
set_target_properties(pliant_python PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so
                                               LIBRARY_OUTPUT_DIRECTORY ${package})

if(SKBUILD)
  install(TARGETS pliant_python DESTINATION pliant COMPONENT python)
  install(FILES ${package}/_ffi.py DESTINATION pliant COMPONENT python)
  install(TARGETS pliant_cli DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
endif()
