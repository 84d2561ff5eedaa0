# SPDX-License-Identifier: GPL-2.0

# Library crates, each after those it imports. Kbuild has no notion of one, so every module
# links its own copy and stands alone.
crates := sys support sendring netdev rdma
libraries := rust/sys/inlines.o $(crates:%=rust/%/lib.o)
lnd_libraries := $(libraries) rust/lnd_proto/lib.o rust/channel/lib.o

obj-m += ipoib_rs.o
ipoib_rs-y := rust/ipoib/ipoib.o rust/sys/trace.o $(libraries)
CFLAGS_rust/sys/trace.o += -I$(src)/rust/sys -Wno-missing-prototypes -Wno-missing-declarations

obj-m += lnd_rs.o
lnd_rs-y := rust/lnd/lnd.o $(lnd_libraries)

obj-m += ib_hwsim.o
ib_hwsim-y := rust/hwsim/hwsim.o rust/sys/inlines.o $(patsubst %,rust/%/lib.o,sys support provider)

ifeq ($(CONFIG_KUNIT),y)
obj-m += ipoib_rs_kunit.o
ipoib_rs_kunit-y := tests-kunit/suites.o $(libraries) rust/lnd_proto/lib.o

obj-m += ib_probe.o
ib_probe-y := tests-kunit/probe/probe.o rust/sys/inlines.o $(patsubst %,rust/%/lib.o,sys support)

obj-m += lnd_rogue.o
lnd_rogue-y := tests-kunit/lnd_rogue/lnd_rogue.o $(lnd_libraries)

obj-m += cm_probe.o
cm_probe-y := tests-kunit/cm_probe/cm_probe.o $(libraries)
endif

# $(call imports,OBJECT,CRATES)
define imports
$(obj)/$1: $(2:%=$(obj)/rust/%/lib.o)
RUSTFLAGS_$1 += $(foreach crate,$2,-L $(obj)/rust/$(crate) --extern $(crate))
endef

# $(call library,CRATE,CRATES IT IMPORTS)
define library
$(call imports,rust/$1/lib.o,$2)
RUSTFLAGS_rust/$1/lib.o += --crate-name $1 --emit=metadata=$(obj)/rust/$1/lib$1.rmeta
$(obj)/rust/$1/lib.o: private modfile := $1
endef

$(eval $(call library,sys))
$(eval $(call library,sendring))
$(eval $(call library,support,sys))
$(eval $(call library,netdev,sys support))
$(eval $(call library,rdma,sys support sendring netdev))
$(eval $(call library,lnd_proto,sendring))
$(eval $(call library,channel,$(crates) lnd_proto))
$(eval $(call library,provider,sys))
$(eval $(call imports,rust/hwsim/hwsim.o,sys support provider))
$(eval $(call imports,rust/ipoib/ipoib.o,$(crates)))
$(eval $(call imports,rust/lnd/lnd.o,$(crates) lnd_proto channel))
$(eval $(call imports,tests-kunit/suites.o,$(crates) lnd_proto))
$(eval $(call imports,tests-kunit/lnd_rogue/lnd_rogue.o,$(crates) lnd_proto channel))
$(eval $(call imports,tests-kunit/probe/probe.o,sys support))
$(eval $(call imports,tests-kunit/cm_probe/cm_probe.o,$(crates)))

include $(src)/rust/sys/bindgen.mk
