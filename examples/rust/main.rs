//! One query over two keys, through bindings that are made from the installed header:
//!
//!     bindgen "$(pkg-config --variable=includedir attnkit)/attnkit/attnkit.h" --with-derive-default -o attnkit.rs
//!     rustc --edition 2021 main.rs $(pkg-config --libs attnkit)

#[allow(dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals)]
mod ak {
    include!("attnkit.rs");
}

use std::{ffi::CStr, ptr};

fn tokens(values: &mut [f32]) -> ak::ak_tensor {
    let shape = [1, values.len() as i64, 1, 1]; // batch, tokens, heads, channels
    unsafe { ak::ak_dense_tensor(values.as_mut_ptr().cast(), ak::ak_type_AK_F32, 4, shape.as_ptr()) }
}

fn main() {
    let (mut q, mut k, mut v, mut out) = ([1.0], [0.0, 3f32.ln()], [4.0, 8.0], [0.0]);
    let args = ak::ak_attention_args {
        struct_size: std::mem::size_of::<ak::ak_attention_args>() as u64,
        q: tokens(&mut q),
        k: tokens(&mut k),
        v: tokens(&mut v),
        out: tokens(&mut out),
        ..Default::default()
    };
    if unsafe { ak::ak_flash_attention(ptr::null(), &args) } != ak::ak_status_AK_OK {
        panic!("{:?}", unsafe { CStr::from_ptr(ak::ak_last_error()) });
    }
    println!("{:.2}", out[0]);
    assert!((out[0] - 7.0).abs() < 1e-5); // the weights are 1/4 and 3/4
}
