// The mark that says which side a tensor is on, and the marks of a call's operands.
//
// It is the storage's allocator, so views, parameters and resized tensors share it, and torch sees no difference.

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/ivalue.h>

namespace {

using c10::IValue;
using c10::StorageImpl;

// These numbers are also in marks.py.
enum Mark { Unmarkable, Host, Card, Pinned };
constexpr int HOST_INDEX = 125, CARD_INDEX = 126;

struct MarkingAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override { return c10::GetAllocator(c10::kCPU)->allocate(bytes); }
    void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

c10::Allocator *const card_allocator = new MarkingAllocator, *const pinned_allocator = new MarkingAllocator;

// Null for other devices, and for wrappers, which have no memory of their own.
StorageImpl *storage_of(const at::Tensor &tensor) {
    const c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
    if (impl->is_sparse()) return storage_of(static_cast<const at::SparseTensorImpl *>(impl)->values());
    if (impl->is_sparse_compressed()) return storage_of(static_cast<const at::SparseCsrTensorImpl *>(impl)->values());
    StorageImpl *storage = impl->unsafe_storage().unsafeGetStorageImpl();
    return storage && storage->device_type() == c10::kCPU ? storage : nullptr;
}

Mark mark_of(const StorageImpl *storage) {
    if (!storage) return Unmarkable;
    return storage->allocator() == card_allocator ? Card : storage->allocator() == pinned_allocator ? Pinned : Host;
}

void set_mark(StorageImpl *storage, Mark mark) {
    if (!storage || mark_of(storage) == mark) return;
    c10::Allocator *marking = mark == Card ? card_allocator : pinned_allocator;
    storage->set_allocator(mark == Host ? c10::GetAllocator(c10::kCPU) : marking);
}

template <class Owner> bool has_python_object(const Owner *owner) { return owner->pyobj_slot()->load_pyobj(); }

// Then a write is the program's transfer. Otherwise it is an op that fills its own result, as `one_hot` does.
bool is_known_to_python(const at::Tensor &tensor, const StorageImpl *storage) {
    if (tensor.is_inference()) return true;  // its views have no base to ask
    if (has_python_object(storage) || has_python_object(tensor.unsafeGetTensorImpl())) return true;
    return tensor.is_view() && has_python_object(tensor._base().unsafeGetTensorImpl());
}

template <class Visit> void for_each_tensor(const IValue &value, const Visit &visit) {
    if (value.isTensor()) return visit(value.toTensor());
    if (!value.isList()) return;
    for (const IValue &item : value.toListRef()) for_each_tensor(item, visit);
}

struct Operands {
    bool are_on_card = false, are_all_marked = true;
    Mark destination = Unmarkable;  // if the call names one

    Operands() = default;

    explicit Operands(c10::ArrayRef<IValue> arguments) {
        for (const IValue &argument : arguments) {
            if (argument.isDevice()) add(std::optional(argument.toDevice()));
            for_each_tensor(argument, [this](const at::Tensor &tensor) { add(tensor); });
        }
    }

    template <class Other> void add(const Other &) {}

    void add(const std::optional<c10::Device> &device) {
        if (device && device->is_cpu() && device->index() == CARD_INDEX) destination = Card;
        if (device && device->is_cpu() && device->index() == HOST_INDEX) destination = Host;
    }

    void add(const std::optional<at::Tensor> &tensor) {
        if (tensor) add(*tensor);
    }

    void add(const at::Tensor &tensor) {
        if (!tensor.defined()) return;
        const StorageImpl *storage = storage_of(tensor);
        if (mark_of(storage) == Card) are_on_card = true;
        else if (!storage || tensor.key_set().has(c10::DispatchKey::Python)) are_all_marked = false;
        else on_host.push_back(storage);
    }

    // Of the results. What is new is the host's already.
    Mark side() const { return destination ? destination : are_on_card ? Card : Unmarkable; }

    void mark_result(const at::Tensor &result) const {
        StorageImpl *storage = side() ? storage_of(result) : nullptr;
        if (std::find(on_host.begin(), on_host.end(), storage) == on_host.end()) set_mark(storage, side());
    }

    void mark_written(const at::Tensor &written) const {
        StorageImpl *storage = side() == Card ? storage_of(written) : nullptr;
        if (mark_of(storage) == Host && !is_known_to_python(written, storage)) set_mark(storage, Card);
    }

  private:
    c10::SmallVector<const StorageImpl *, 8> on_host;
};

}  // namespace
