#ifndef COMMSVC_DOORS_HOOKS_H
#define COMMSVC_DOORS_HOOKS_H

/* Reports whether a library that is loaded now gets the hooks. */
int doors_hooked(void);
/* These count the Guards, and the unproven connections with a descriptor. */
void doors_add_guards(int count);
void doors_add_unproven(int fd, int count);

#endif
