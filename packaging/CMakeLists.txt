# `cmake --install`. A wheel is an installation too, with the Python package as its prefix.
if(SKBUILD)
  set_target_properties(library PROPERTIES VERSION 0) # a wheel can hold no links
  set(namelink NAMELINK_SKIP)
endif()

set_target_properties(overspill library ${modules} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
set_target_properties(library PROPERTIES EXPORT_NAME overspill)

install(TARGETS overspill ${modules} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(TARGETS library EXPORT overspill LIBRARY ${namelink}
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${PROJECT_SOURCE_DIR}/include/overspill.h TYPE INCLUDE)
if(SKBUILD)
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/overspill)
write_basic_package_version_file(overspill-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT overspill NAMESPACE overspill:: FILE overspill-config.cmake
        DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/overspill-config-version.cmake
        DESTINATION ${package_folder})

# Paths are relative to the file, since `cmake --install --prefix` comes after this.
file(RELATIVE_PATH headers_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(overspill.pc.in overspill.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/overspill.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
  add_custom_target(manual) # it is written by a program for the other machine
  return()
endif()
add_executable(describe describe.c ${PROJECT_SOURCE_DIR}/cli/commands.c)
target_include_directories(describe PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(describe PRIVATE library)

set(forms man bash zsh fish)
set(names overspill.1 overspill _overspill overspill.fish)
set(folders ${CMAKE_INSTALL_MANDIR}/man1 ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
            ${CMAKE_INSTALL_DATADIR}/zsh/site-functions
            ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
foreach(form name folder IN ZIP_LISTS forms names folders)
  set(page ${CMAKE_CURRENT_BINARY_DIR}/overspill.${form})
  add_custom_command(OUTPUT ${page} COMMAND describe ${form} > ${page} DEPENDS describe)
  install(FILES ${page} RENAME ${name} DESTINATION ${folder})
  list(APPEND pages ${page})
endforeach()
add_custom_target(manual ALL DEPENDS ${pages})
