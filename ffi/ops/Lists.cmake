# Lists the ops and their kernels by reading the sources, so that a new op edits no existing file.
include_guard()

set(generated_dir ${PROJECT_BINARY_DIR}/generated)
target_include_directories(jax_devops_options INTERFACE ${generated_dir})

# Sets `result` to all that matches `pattern` at the start of a line in the remaining arguments.
function(find_definitions result pattern)
  set(found "")
  foreach(source IN LISTS ARGN)
    file(READ ${source} text)
    string(REGEX MATCHALL "\n${pattern}" matches "${text}")
    list(APPEND found ${matches})
  endforeach()
  list(TRANSFORM found STRIP)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Writes the header `name`, which declares each `void Run(const ops::...)` that the sources define.
function(declare_kernels name)
  find_definitions(kernels "void Run\\(const ops::[^)]*\\)" ${ARGN})
  list(JOIN kernels ";\n" declarations)
  file(CONFIGURE OUTPUT ${generated_dir}/${name} CONTENT "${declarations};\n" @ONLY)
endfunction()

# An op is a struct that has a Parse, and its targets have the struct's name in snake case.
function(list_ops)
  set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${folder} ${folder}/*.h)
  list(REMOVE_ITEM headers all.h parse.h)
  list(TRANSFORM headers REPLACE ".+" "#include \"ops/\\0\"\n")
  string(JOIN "" content ${headers} "#define JAX_DEVOPS_FOR_EACH_OP(X)")
  file(GLOB parsers CONFIGURE_DEPENDS ${folder}/parse/*.cc)
  find_definitions(structs "void Parse\\(Call& call, [A-Za-z0-9]+" ${parsers})
  list(TRANSFORM structs REPLACE ".* " "")
  foreach(struct IN LISTS structs)
    string(REGEX REPLACE "([a-z0-9])([A-Z])" "\\1_\\2" name ${struct})
    string(TOLOWER ${name} name)
    string(APPEND content " X(${struct}, ${name})")
  endforeach()
  file(CONFIGURE OUTPUT ${generated_dir}/op_list.inc CONTENT "${content}\n" @ONLY)
endfunction()

list_ops()
