# Looks up build requirements in the Python environment, without importing them.

function(python_query package code output)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "${code}"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package ${package}, which ${Python_EXECUTABLE} lacks")
  endif()
  set(${output} "${answer}" PARENT_SCOPE)
endfunction()

function(python_package_dir package output)
  python_query(${package}
    "from importlib.util import find_spec\nprint(find_spec('${package}').submodule_search_locations[0])" answer)
  set(${output} "${answer}" PARENT_SCOPE)
endfunction()

function(python_package_version package output)
  python_query(${package} "from importlib.metadata import version\nprint(version('${package}'))" answer)
  set(${output} "${answer}" PARENT_SCOPE)
endfunction()
