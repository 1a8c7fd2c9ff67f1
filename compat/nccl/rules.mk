# libnccl.so.2 has a folder of its own, so that build/lib on a search path does not replace NCCL.
NCCL_LIBRARY := build/lib/nccl/libnccl.so.2
NCCL_SOURCES := $(wildcard compat/nccl/*.c)
NCCL_FLAGS := -std=c11 -D_GNU_SOURCE -Iinclude -Wall -Wextra -Wshadow

all: $(NCCL_LIBRARY)

# Its run path leads dlopen to libcommsvc.so.1.
$(NCCL_LIBRARY): $(NCCL_SOURCES) $(wildcard compat/nccl/*.h) compat/nccl/exports.map include/commsvc.h internal/launch/address.h internal/settings/text.h
	@mkdir -p $(@D)
	$(CC) $(NCCL_FLAGS) -O2 -g -fPIC -shared -pthread -o $@ $(NCCL_SOURCES) -ldl -lm -Wl,-soname,libnccl.so.2 \
		-Wl,--version-script=compat/nccl/exports.map -Wl,-rpath,'$$ORIGIN/..' -Wl,-z,nodelete -Wl,-z,defs -Wl,-Bsymbolic
	@ln -sf libnccl.so.2 $(@D)/libnccl.so

.PHONY: lint-nccl
lint: lint-nccl
lint-nccl:
	$(CC) -fsyntax-only $(NCCL_FLAGS) $(WARNINGS) $(NCCL_SOURCES)
