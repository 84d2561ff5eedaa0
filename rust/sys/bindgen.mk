# SPDX-License-Identifier: GPL-2.0
#
# Generates bindings.rs for the items named in *.bindgen, and inlines.c, which gives each inline
# function among them a symbol.

bindgen_lists := $(sort $(wildcard $(src)/rust/sys/*.bindgen))

# Only flags that affect declarations, since libclang does not know all of GCC's.
bindgen_c_flags = -Wp,-MMD,$(depfile) $(NOSTDINC_FLAGS) $(LINUXINCLUDE) \
	-include $(srctree)/include/linux/compiler_types.h \
	$(filter -D% -std=% -fms-% -funsigned-char -fshort-wchar,$(c_flags)) \
	--target=$(shell $(CC) $(CLANG_FLAGS) -dumpmachine) -fno-builtin -w -D__BINDGEN__ -DMODULE

quiet_cmd_bindgen = BINDGEN $@
      cmd_bindgen = mkdir -p $(dir $@); \
	$(BINDGEN) $(abspath $<) -o $@ $(shell sed '/^$(pound)/d' $(bindgen_lists)) \
		--wrap-static-fns --wrap-static-fns-path $(dir $@)inlines \
		-- $(bindgen_c_flags)

targets += rust/sys/bindings.rs
$(obj)/rust/sys/bindings.rs: $(src)/rust/sys/bindings.h $(bindgen_lists) FORCE
	$(call if_changed_dep,bindgen)

$(obj)/rust/sys/inlines.c: $(obj)/rust/sys/bindings.rs ;
$(obj)/rust/sys/inlines.o: $(obj)/rust/sys/inlines.c
$(obj)/rust/sys/inlines.o: private modname := rdma_rs
CFLAGS_rust/sys/inlines.o += -Wno-missing-prototypes -Wno-missing-declarations

$(obj)/rust/sys/lib.o: $(obj)/rust/sys/bindings.rs
$(obj)/rust/sys/lib.o: export SYS_BINDINGS = $(abspath $(obj)/rust/sys/bindings.rs)
$(obj)/rust/sys/lib.o: private rust_allowed_features := cfi_encoding
