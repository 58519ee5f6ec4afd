# The libraries as they are installed, and the install rules. Each library is first joined into one
# object in which only its headers' functions are global, so a static one leaks no name either.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

file(GLOB public_headers CONFIGURE_DEPENDS include/*.h)
file(GLOB lm_headers CONFIGURE_DEPENDS include/pliant_lm*.h)
set(core_headers ${public_headers})
list(REMOVE_ITEM core_headers ${lm_headers})

function(pliant_library name export_name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "OBJECTS;HEADERS;NEEDS;ABOVE")
  set(joined ${PROJECT_BINARY_DIR}/lib/${name}.o)
  add_custom_command(
    OUTPUT ${joined} VERBATIM COMMAND_EXPAND_LISTS
    DEPENDS pliant pliant_lm ${arg_HEADERS} scripts/public-symbols.sh
    COMMAND ${CMAKE_COMMAND} -E make_directory lib
    COMMAND ${PROJECT_SOURCE_DIR}/scripts/public-symbols.sh ${arg_HEADERS} > lib/${name}.symbols
    COMMAND ${CMAKE_C_COMPILER} -r -nostdlib ${arg_OBJECTS} -o ${joined}
    COMMAND ${CMAKE_OBJCOPY} --keep-global-symbols=lib/${name}.symbols ${joined})
  add_custom_target(${name}_joined DEPENDS ${joined})
  foreach(kind shared static)
    string(TOUPPER ${kind} type)
    string(REPLACE "_shared" "" exported ${export_name}_${kind})
    set(target ${name}_${kind})
    add_library(${target} ${type} ${joined})
    add_dependencies(${target} ${name}_joined)
    set_target_properties(${target} PROPERTIES
      OUTPUT_NAME ${name} EXPORT_NAME ${exported} LINKER_LANGUAGE C INSTALL_RPATH $ORIGIN
      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
      LIBRARY_OUTPUT_DIRECTORY lib ARCHIVE_OUTPUT_DIRECTORY lib)
    target_link_libraries(${target} PRIVATE ${arg_NEEDS} ${system_libraries})
    if(arg_ABOVE)
      target_link_libraries(${target} PUBLIC ${arg_ABOVE}_${kind})
    endif()
    install(TARGETS ${target} EXPORT pliant INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    add_dependencies(installed ${target})
  endforeach()
  target_link_options(${name}_shared PRIVATE LINKER:-z,defs LINKER:--gc-sections)
endfunction()

add_custom_target(installed DEPENDS pliant_cli)
set(system_libraries -lm -ldl -pthread)
set(core_objects $<TARGET_OBJECTS:pliant>)

# All that an export needs: no graphs, no compiler and no CUDA.
set(runtime_files "/src/(base|sym|formats|kernels|kernels/formats|runtime)/[^/]*$")
set(cache_files "/src/nn/(kv/(cache|file|layers|pages|run|states)|files/checksummed_file)\\.c")
pliant_library(pliant_runtime runtime HEADERS ${core_headers} NEEDS ${CORE_DEPS_LDFLAGS}
               OBJECTS "$<FILTER:${core_objects},INCLUDE,${runtime_files}|${cache_files}>")
pliant_library(pliant core HEADERS ${core_headers} NEEDS ${CORE_DEPS_LDFLAGS} OBJECTS ${core_objects})

# This has its own copy of the helpers in src/base, but not of those that keep the process's state.
set(base_objects "$<FILTER:${core_objects},INCLUDE,/src/base/[^/]*$>")
pliant_library(pliant_lm pliant HEADERS ${lm_headers} ABOVE pliant
               NEEDS ${LM_DEPS_LDFLAGS} ${CORE_DEPS_LDFLAGS}
               OBJECTS $<TARGET_OBJECTS:pliant_lm>
                       "$<FILTER:${base_objects},EXCLUDE,/(error|host)\\.c>")

install(TARGETS pliant_cli)
install(FILES ${public_headers} TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/pliant)
install(EXPORT pliant NAMESPACE pliant:: FILE pliant-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(pliant-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/pliant-config-version.cmake DESTINATION ${package_folder})

function(pliant_pkg_config name description libraries)
  set(folder ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig)
  file(RELATIVE_PATH headers ${folder} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  if(NOT CMAKE_INSTALL_PREFIX STREQUAL "/usr") # where the loader would not look by itself
    set(libraries "-Wl,-rpath,\${libdir} ${libraries}")
  endif()
  string(JOIN " " private ${ARGN} ${system_libraries})
  configure_file(cmake/pliant.pc.in lib/${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/lib/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

pliant_pkg_config(pliant "A tensor compiler, with language models" "-lpliant_lm -lpliant"
                  ${LM_DEPS_STATIC_LDFLAGS} ${CORE_DEPS_STATIC_LDFLAGS})
pliant_pkg_config(pliant-core "A tensor compiler" -lpliant ${CORE_DEPS_STATIC_LDFLAGS})
pliant_pkg_config(pliant-runtime "Runs programs that Pliant exported" -lpliant_runtime
                  ${CORE_DEPS_STATIC_LDFLAGS})
