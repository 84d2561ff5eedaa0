# SPDX-License-Identifier: GPL-2.0
#
#   make [KDIR=...]         build the modules into build/<kernel release>/
#   make modules_install    install them
#   make demo | test | bench    these fetch their own toolchain and kernel, and run in a VM

KDIR ?= /lib/modules/$(shell uname -r)/build

release = $(shell cat "$(KDIR)/include/config/kernel.release")
out = $(CURDIR)/build/$(release)
llvm = $(shell grep -qs '^CONFIG_LD_IS_LLD=y' "$(KDIR)/include/config/auto.conf" && echo LLVM=1)
kbuild = $(MAKE) --no-print-directory -C "$(KDIR)" M="$(CURDIR)" $(llvm)

.PHONY: modules modules_install clippy check-kdir clean demo test bench

modules: check-kdir
	@mkdir -p "$(out)"
	@flock "$(out)" $(kbuild) MO="$(out)" modules
	@for module in build/$(release)/*.ko; do ln -sf "$$module" .; done

modules_install: check-kdir
	@$(kbuild) MO="$(out)" modules_install

clippy: check-kdir
	@$(kbuild) MO="$(out)-clippy" CLIPPY=1 KRUSTFLAGS=-Dwarnings modules

check-kdir:
	@scripts/check-kdir "$(KDIR)" $(RUSTC)

clean:
	rm -rf build *.ko

demo:
	@scripts/demo $(if $(FABRIC),--fabric "$$FABRIC")

test:
	@scripts/test $(if $(T),"$$T")

bench:
	@scripts/bench $(if $(SUITE),--suite "$$SUITE") $(if $(filter-out 0,$(CHECK)),--check)
