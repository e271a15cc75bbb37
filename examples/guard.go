// Package guard makes a write once from Go, over the HTTP API. See docs/reference/http.md.
package guard

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"
)

type obj = map[string]any

type Store struct{ URL, Token string }

type Refusal struct{ Code, Detail string }

func (r *Refusal) Error() string { return r.Code + ": " + r.Detail }

type Write struct {
	Name   string
	Act    func(operationID string) (any, error) // sends the id as the idempotency key
	Find   func(operationID string) (any, error) // nil if the service does not have it
	Settle time.Duration                         // the longest that Act's request can stay in flight
}

func (s Store) do(method, path string, body, into any) error {
	sent, err := json.Marshal(body)
	if err != nil {
		return err
	}
	request, err := http.NewRequest(method, s.URL+"/v1"+path, bytes.NewReader(sent))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+s.Token)
	reply, err := (&http.Client{Timeout: 10 * time.Second}).Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode < 300 {
		return json.NewDecoder(reply.Body).Decode(into)
	}
	refusal := &Refusal{Detail: reply.Status}
	_ = json.NewDecoder(reply.Body).Decode(refusal)
	return refusal
}

// Guard makes the write once, however often it is called, and returns its result.
func (s Store) Guard(runID, callID string, w Write, arguments any) (any, error) {
	run := "/runs/" + url.PathEscape(runID)
	var stored []struct{ Facts, Data obj }
	tell := func(event obj) error { return s.do("POST", run+"/events", obj{"events": []obj{event}}, &stored) }
	about := func(kind string, data obj) obj { return obj{"type": kind, "tool_call_id": callID, "data": data} }
	if err := tell(obj{"id": "start", "type": "run.started"}); err != nil { // a resend is stored once
		return nil, err
	}
	for {
		err := tell(about("tool.started", obj{"name": w.Name, "arguments": arguments}))
		if err == nil {
			attempt := stored[0].Facts["attempt"]
			result, err := w.Act(stored[0].Facts["operation_id"].(string))
			if err != nil { // add http_status if there is one, so that the store can classify it
				_ = tell(about("tool.failed", obj{"attempt": attempt, "error": obj{"message": err.Error()}}))
				return nil, err
			}
			return result, tell(about("tool.succeeded", obj{"attempt": attempt, "result": result}))
		}
		var refusal *Refusal
		if !errors.As(err, &refusal) || refusal.Code != "call_settled" && refusal.Code != "outcome_unknown" {
			return nil, err
		}
		var call struct {
			Settled   string
			Operation string `json:"operation_id"`
			Attempt   int    `json:"unsettled_attempt"`
			Answer    int    `json:"answer_seq"`
		}
		if s.do("GET", run+"/calls/"+url.PathEscape(callID), nil, &call) != nil || call.Settled == "rejected" {
			return nil, refusal
		}
		if call.Settled != "" {
			var page struct{ Items []struct{ Data obj } }
			query := fmt.Sprintf("/events?exact=true&limit=1&run_id=%s&after_seq=%d", url.QueryEscape(runID), call.Answer-1)
			if err := s.do("GET", query, nil, &page); err != nil {
				return nil, err
			}
			return page.Items[0].Data["result"], nil
		}
		if call.Attempt == 0 { // an equal call of another id is in doubt
			return nil, refusal
		}
		time.Sleep(w.Settle)
		found, err := w.Find(call.Operation)
		if err != nil {
			return nil, err
		}
		receipt := obj{"attempt": call.Attempt, "outcome": "applied", "result": found}
		if found == nil {
			receipt = obj{"attempt": call.Attempt, "outcome": "not_applied"}
		}
		if err := tell(about("receipt.checked", receipt)); err != nil {
			return nil, err
		}
	}
}
