# Builds the program OUT/NAME with FLAGS. INFERENCE and TRAINING name the instruction sets whose
# kernels it tests, and THREADS adds the pool's own tests. Programs in one folder share kernels.
MAKEFLAGS += --silent
COMPILE = $(CXX) -std=c++20 -Og -Wall -ffp-contract=off -fno-math-errno -fno-strict-aliasing \
	-Irolled -I$(ROOT)/csrc -I$(BUILD) $(FLAGS) -MMD -MP

kernels := $(basename $(notdir $(wildcard $(ROOT)/csrc/kernels/*.cpp)))
training := $(filter train_%,$(kernels))
inference := $(filter-out train_% bf16_dot_matmul,$(kernels))
# As in CMakeLists.txt: each set's base, and the sources that it compiles.
base_of = $(shell awk '$$1 ~ /^add_kernels.$1$$/ {print $$2}' $(ROOT)/CMakeLists.txt)
sources_of = $(strip $(if $(filter %_bf16,$1),bf16_dot_matmul bf16_pair_matmul roofline, \
	$(if $(filter %_vnni %_dot %_i8mm,$1),integer_matmul int16_matmul attention_tile full_attention roofline,$(inference))))
flags_neon_bf16 := -march=armv8.2-a+bf16
flags_neon_i8mm := -march=armv8.2-a+dotprod+i8mm
flags_neon_dot := -march=armv8.2-a+dotprod
# Emulated sets are slow to instrument, and AVX2 runs the same source.
flags_avx512 := -fno-sanitize=undefined
flags_avx_vnni := -fno-sanitize=all
flags_avx512_vnni := -fno-sanitize=all
flags_avx512_bf16 := $(flags_avx512)

tests := harness $(if $(THREADS),test_threads) $(if $(TRAINING),test_training test_training_dense) \
	$(if $(INFERENCE),test_matmul test_rowwise test_attention test_full_attention test_recurrent)
bases := $(foreach set,$(INFERENCE),$(call base_of,$(set)))
# The portable build is the reference for decoding weights, and for training.
objects := $(sort $(tests:%=$(NAME).tests/%) $(addprefix runtime/,isa memory omp_pool thread_pool) \
	$(if $(INFERENCE),portable/matrix portable/quantise) \
	$(foreach base,$(bases),$(addprefix $(base)/,float_matmul bf12 bf16_pair_matmul attention)) \
	$(foreach set,$(INFERENCE),$(addprefix $(set)/,$(call sources_of,$(set)))) \
	$(foreach set,$(if $(TRAINING),portable $(TRAINING)),$(addprefix $(set)/,$(training))))
objects := $(objects:%=$(OUT)/%.o)

upper = $(shell echo $1 | tr a-z A-Z)
# "avx_vnni avx2" becomes "Isa::kAvxVnni,Isa::kAvx2".
enumerators = $(shell echo $1 | sed -E 's/(\w+)/Isa::k\u\1/g; s/_(.)/\u\1/g; s/ /,/g')
SETS := -DINFERENCE_SETS=$(call enumerators,$(INFERENCE)) -DTRAINING_SETS=$(call enumerators,$(TRAINING))

$(OUT)/$(NAME): $(objects)
	$(CXX) $(FLAGS) $(LDFLAGS) -pthread $^ -o $@

# The same kernels as a Python module.
ifeq ($(NAME),module)
nanobind := $(shell $(PYTHON) -m nanobind --include_dir)/..
python_flags := -I$(nanobind)/include -I$(nanobind)/ext/robin_map/include -w \
	-I$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
host := $(patsubst $(ROOT)/csrc/%.cpp,$(OUT)/%.o,$(wildcard $(ROOT)/csrc/runtime/*.cpp $(ROOT)/csrc/bindings/*.cpp))

$(OUT)/_native.so: $(sort $(filter-out $(OUT)/$(NAME).tests/%,$(objects)) $(host)) $(OUT)/nanobind.o
	$(CXX) $(FLAGS) -shared $^ -o $@

$(OUT)/nanobind.o:
	$(CXX) -std=c++20 -fPIC -fno-strict-aliasing $(python_flags) -c $(nanobind)/src/nb_combined.cpp -o $@
endif

$(OUT)/precompiled.h.gch: precompiled.h
	mkdir -p $(@D) && cp $< $(@D)
	$(COMPILE) -x c++-header $< -o $@

# $1: a folder of objects. $2: the folder of their sources. $3: their flags.
define rule
$(OUT)/$1/%.o: $2/%.cpp $(OUT)/precompiled.h.gch
	mkdir -p $$(@D)
	$(COMPILE) -include $(OUT)/precompiled.h $3 -c $$< -o $$@
endef
$(eval $(call rule,$(NAME).tests,.,$(SETS)))
$(eval $(call rule,runtime,$(ROOT)/csrc/runtime))
$(eval $(call rule,bindings,$(ROOT)/csrc/bindings,$(python_flags)))
$(foreach set,$(sort portable $(bases) $(INFERENCE) $(TRAINING)), \
	$(eval $(call rule,$(set),$(ROOT)/csrc/kernels,-DUNPAD_SIMD=$(set) \
		$(addprefix -DUNPAD_TARGET_,$(call upper,$(set) $(call base_of,$(set)))) $(flags_$(set)))))

-include $(wildcard $(OUT)/*.d $(OUT)/*/*.d)
