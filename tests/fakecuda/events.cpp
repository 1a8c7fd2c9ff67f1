// Events, which order one stream after another, and bring a stream into another's capture.
#include <unistd.h>

#include "streams.h"

// What was recorded last: a point of a stream, or of a capture.
struct Event {
    std::shared_ptr<std::atomic<bool>> reached;
    std::shared_ptr<Capture> capture;
};

API cuEventCreate(Event **event, unsigned) {
    NEED_CONTEXT();
    *event = new Event;
    return SUCCESS;
}

API cuEventDestroy_v2(Event *event) {
    delete event;
    return SUCCESS;
}

API cuEventRecord(Event *event, Stream *stream) {
    NEED_STREAM(stream);
    auto reached = std::make_shared<std::atomic<bool>>(false);
    *event = {reached, stream->capture};
    if (stream->capture) return SUCCESS;
    lock.unlock();
    return enqueue(stream, [=] { *reached = true; });
}

API cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
    NEED_STREAM(stream);
    if (!event->reached) return SUCCESS;
    if (event->capture && event->capture->origin->capture != event->capture) return CAPTURED_EVENT;
    if (stream->capture) return stream->capture == event->capture ? SUCCESS : STREAM_CAPTURE_ISOLATION;
    if (event->capture) {
        stream->capture = event->capture;
        stream->capture->streams.push_back(stream);
        return SUCCESS;
    }
    lock.unlock();
    return enqueue(stream, [reached = event->reached, ctx = stream->ctx] {
        while (!*reached && !ctx->error) usleep(20);
    });
}
