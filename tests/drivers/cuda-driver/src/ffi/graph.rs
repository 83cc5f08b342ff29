//! Entry points for stream capture and graphs.

use super::{Out, answer, call, non_null};
use crate::status::{Code, require};

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: usize, mode: u32) -> Code {
    call("cuStreamBeginCapture", |driver| driver.begin_capture(stream, mode))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: usize, graph: Out<usize>) -> Code {
    call("cuStreamEndCapture", |driver| {
        // A failed capture gives a null graph.
        let graph = non_null(graph)?.write(0);
        *graph = driver.end_capture(stream)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: usize, status: Out<u32>) -> Code {
    answer("cuStreamIsCapturing", status, |driver| Ok(driver.capture_status(stream)? as u32))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: usize,
    status: Out<u32>,
    id: Out<usize>,
    graph: Out<usize>,
    dependencies: usize,
    dependency_count: usize,
) -> Code {
    answer("cuStreamGetCaptureInfo", status, |driver| {
        require!(dependencies | dependency_count == 0, "the stand-in does not list dependencies");
        let (status, capture) = driver.capture_info(stream)?;
        [id, graph].into_iter().flatten().for_each(|out| _ = out.write(capture));
        Ok(status as u32)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuUserObjectCreate(
    object: Out<usize>,
    data: usize,
    destroy: Option<unsafe extern "C" fn(usize)>,
    count: u32,
    flags: u32,
) -> Code {
    answer("cuUserObjectCreate", object, |driver| {
        let destroy = non_null(destroy)?;
        // SAFETY: the caller's destructor may be called once with its data, on any thread.
        driver.create_user_object(Box::new(move || unsafe { destroy(data) }), count, flags)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectRelease(object: usize, count: u32) -> Code {
    call("cuUserObjectRelease", |driver| driver.release_user_object(object, count))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphRetainUserObject(graph: usize, object: usize, count: u32, flags: u32) -> Code {
    call("cuGraphRetainUserObject", |driver| driver.retain_in_graph(graph, object, count, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> Code {
    call("cuThreadExchangeStreamCaptureMode", |driver| {
        let mode = non_null(mode)?;
        *mode = driver.exchange_capture_mode(*mode)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(handle: Out<usize>, graph: usize, flags: u64) -> Code {
    answer("cuGraphInstantiateWithFlags", handle, |driver| driver.instantiate(graph, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: usize, stream: usize) -> Code {
    call("cuGraphUpload", |driver| driver.upload_graph(executable, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: usize, stream: usize) -> Code {
    call("cuGraphLaunch", |driver| driver.launch_graph(executable, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: usize) -> Code {
    call("cuGraphExecDestroy", |driver| driver.destroy_executable(executable))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: usize) -> Code {
    call("cuGraphDestroy", |driver| driver.destroy_graph(graph))
}
