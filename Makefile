# SPDX-License-Identifier: GPL-2.0
#
#   make [KDIR=...]         build the modules into build/<kernel release>/
#   make modules_install    install them
#   make swap_install       install the ipoib-rs command, which puts them in place of ib_ipoib
#   make deb                build a DKMS package of both, and one of lndctl, into build/
#   make demo | test | test-package | test-lustre | bench | soak
#                           these fetch a kernel and its toolchain, and run in a VM

KDIR ?= /lib/modules/$(shell uname -r)/build
# Where Debian's headers get the Rust metadata that they lack.
METADATA_DIR ?= $(CURDIR)/build/metadata

release = $(shell cat "$(KDIR)/include/config/kernel.release")
out = $(CURDIR)/build/$(release)
kdir = $(if $(wildcard $(KDIR)/rust/libkernel.rmeta),$(KDIR),$(METADATA_DIR)/$(release))
llvm = $(shell grep -qs '^CONFIG_LD_IS_LLD=y' "$(KDIR)/include/config/auto.conf" && echo LLVM=1)
kbuild = $(MAKE) --no-print-directory -C "$(kdir)" M="$(CURDIR)" $(llvm)

.PHONY: modules modules_install swap_install clippy no_gangs kdir clean deb demo test test-package test-lustre bench soak

modules: kdir
	@mkdir -p "$(out)"
	@flock "$(out)" $(kbuild) MO="$(out)" modules
	@for module in build/$(release)/*.ko; do ln -sf "$$module" .; done

# Kbuild skips depmod where the headers have no System.map, as distributions' do not.
modules_install: kdir
	@$(kbuild) MO="$(out)" cmd_depmod= modules_install
	@depmod -b "$(INSTALL_MOD_PATH)/" "$(release)"

swap_install:
	install -D -t "$(DESTDIR)/usr/sbin" scripts/swap/ipoib-rs
	install -D -t "$(DESTDIR)/usr/lib/ipoib-rs" scripts/swap/load
	install -m 644 -t "$(DESTDIR)/usr/lib/ipoib-rs" scripts/swap/modprobe.conf
	install -D scripts/swap/initramfs-hook "$(DESTDIR)/usr/share/initramfs-tools/hooks/ipoib-rs"

clippy: kdir
	@$(kbuild) MO="$(out)-clippy" CLIPPY=1 KRUSTFLAGS=-Dwarnings modules

# What the gang suite measures a lone transfer against.
no_gangs: kdir
	@$(kbuild) MO="$(out)-no-gangs" KRUSTFLAGS=--cfg=no_gangs lnd_rs.ko

kdir:
	@scripts/check-kdir "$(KDIR)" $(RUSTC)
	+@[ "$(kdir)" = "$(KDIR)" ] || scripts/debian-kdir "$(KDIR)" "$(kdir)"

clean:
	rm -rf build *.ko

deb:
	@scripts/deb

demo:
	@scripts/demo $(if $(FABRIC),--fabric "$$FABRIC")

test:
	@scripts/test $(if $(T),"$$T")

test-package:
	@scripts/test-package $(if $(T),"$$T")

test-lustre:
	@scripts/test-lustre $(if $(T),"$$T")

bench:
	@scripts/bench $(if $(SUITE),--suite "$$SUITE") $(if $(SEED),--seed "$$SEED") \
		$(if $(filter-out 0,$(CHECK)),--check)

soak:
	@scripts/soak $(if $(SEED),--seed "$$SEED") $(if $(MINUTES),--minutes "$$MINUTES")
