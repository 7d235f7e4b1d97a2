# Runs the compiler command that follows "--", and fails if ptxas reports a loss of performance.
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE 4 ${last})
  list(APPEND command "${CMAKE_ARGV${index}}")
endforeach()
execute_process(COMMAND ${command} OUTPUT_VARIABLE output ERROR_VARIABLE output
                ECHO_OUTPUT_VARIABLE ECHO_ERROR_VARIABLE COMMAND_ERROR_IS_FATAL ANY)
if(output MATCHES "\\(C75(08|1[0-5])\\)")
  message(FATAL_ERROR "ptxas serialised wgmma instructions or ignored setmaxnreg")
endif()
