# The library and a plug-in exchange the structs of these headers, which change between releases
# while the version stays. So they compare a hash of the headers too.
file(GLOB shared_headers CONFIGURE_DEPENDS cpp/core/*.h cpp/include/moekern/enums.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shared_headers})
set(hash "")
foreach(header ${shared_headers})
  file(READ ${header} text)
  string(SHA1 hash "${hash}${text}")
endforeach()
string(SUBSTRING ${hash} 0 8 hash)
set(build_id_definition MOEKERN_BUILD_ID="${PROJECT_VERSION}+${hash}")
