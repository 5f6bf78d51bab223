// One query over two keys, through cgo and the installed header: go run main.go
package main

// #cgo pkg-config: attnkit
// #include <attnkit/attnkit.h>
import "C"

import (
	"fmt"
	"log"
	"math"
	"runtime"
	"unsafe"
)

func check(status C.ak_status) {
	if status != C.AK_OK {
		log.Fatal(C.GoString(C.ak_last_error()))
	}
}

func main() {
	runtime.LockOSThread() // ak_last_error belongs to the thread

	// A struct that goes to C may not point at Go's memory, so the values lie in the library's.
	var memory unsafe.Pointer
	check(C.ak_allocate(nil, 6*4, &memory))
	defer C.ak_free(nil, memory)
	values := unsafe.Slice((*float32)(memory), 6)
	copy(values, []float32{1, 0, float32(math.Log(3)), 4, 8}) // q, k and v; out follows
	tokens := func(first, count int) C.ak_tensor {
		shape := []C.int64_t{1, C.int64_t(count), 1, 1} // batch, tokens, heads, channels
		return C.ak_dense_tensor(unsafe.Pointer(&values[first]), C.AK_F32, 4, &shape[0])
	}

	args := C.ak_attention_args{struct_size: C.sizeof_ak_attention_args}
	args.q, args.k, args.v, args.out = tokens(0, 1), tokens(1, 2), tokens(3, 2), tokens(5, 1)
	check(C.ak_flash_attention(nil, &args))
	fmt.Printf("%.2f\n", values[5])
	if !(math.Abs(float64(values[5])-7) < 1e-5) {
		log.Fatal("expected 7, since the weights are 1/4 and 3/4")
	}
}
