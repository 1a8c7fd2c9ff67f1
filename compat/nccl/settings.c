/* NCCL's environment variables. */
#include "../../internal/settings/text.h"
#include "layer.h"

setting_value setting(const char *name) {
    setting_value value;
    setting_text(name, value.text, sizeof value.text);
    return value;
}

nc_result read_switch(const char *name, bool *on) {
    setting_value value = setting(name);
    if (!*value.text) return NC_OK;
    if (strcmp(value.text, "0") && strcmp(value.text, "1")) return fail(NC_BAD_ARGUMENT, "%s is \"%s\", not 0 or 1", name, value.text);
    *on = *value.text == '1';
    return NC_OK;
}
