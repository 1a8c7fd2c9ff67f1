/* What the Go side of the library tells the constructors of load.c. */
#ifndef COMMSVC_LOAD_H
#define COMMSVC_LOAD_H

/* Lets the loading of the library finish. */
void load_runtime_started(void);

#endif
