// Calls a C function of another compiler's, whose parameters are all pointers and 64-bit integers.

namespace {

struct ForeignCall {
    static constexpr size_t WORDS = 128;  // as in `foreign.py`. The caller clears the stack, so spare ones do no harm

    uintptr_t address;
    size_t words[WORDS - 1];

    template <size_t... N> void run(std::index_sequence<N...>) const {
        reinterpret_cast<void (*)(decltype(N)...)>(address)(words[N]...);
    }
};

}  // namespace

extern "C" void call_foreign(int, const ForeignCall *call) {
    call->run(std::make_index_sequence<ForeignCall::WORDS - 1>());
}
