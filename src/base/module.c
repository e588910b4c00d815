#include "base/module.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool module_find(const char *name, char path[PATH_MAX]) {
    // dladdr finds the file that holds this variable: the library, or the program, which has no
    // name.
    static const char in_this_object = 1;
    struct link_map *object;
    char folder[PATH_MAX];
    snprintf(path, PATH_MAX, "%s", name);
    if (!dladdr1(&in_this_object, &(Dl_info){0}, (void **)&object, RTLD_DL_LINKMAP) ||
        !realpath(*object->l_name ? object->l_name : "/proc/self/exe", folder))
        return false;
    *strrchr(folder, '/') = '\0';
    if (snprintf(path, PATH_MAX, "%s/" LIBRARIES_FROM_COMMAND "/%s", folder, name) < PATH_MAX &&
        !access(path, R_OK))
        return true;
    return snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX && !access(path, R_OK);
}

void *module_entry(const char *path, const char *symbol, bool global, osp_error *error) {
    void *module = dlopen(path, RTLD_NOW | RTLD_NODELETE | (global ? RTLD_GLOBAL : RTLD_LOCAL));
    void *entry = module ? dlsym(module, symbol) : NULL;
    if (!entry)
        error_set(error, OSP_ERROR_SYSTEM, "%s", dlerror());
    if (module)
        dlclose(module);
    return entry;
}
